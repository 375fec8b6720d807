"""Full fine-tuning of SmolLM2-135M on pairs of uneven length, beside TRL's SFTTrainer on the same data.

`python -m benchmarks.finetuning PAIRS SETTINGS` is TRL's side, which prints its seconds and its mean loss.
"""

import importlib.util
import json
import random
import sys
import tempfile
from pathlib import Path
from typing import Any

from .measuring import print_table, python_with_peak

MODEL, EXAMPLES, BATCH, RATE = "HuggingFaceTB/SmolLM2-135M-Instruct", 40, 8, 2e-5
EQUAL: dict[str, Any] = {"per_device_train_batch_size": BATCH, "num_train_epochs": 1, "learning_rate": RATE}
EQUAL |= {"use_cpu": True, "bf16": False, "gradient_checkpointing": False, "save_strategy": "no", "report_to": "none"}
PEERS: dict[str, dict[str, Any]] = {
    "TRL, the same batch": {},
    "TRL, one example at a time": {"per_device_train_batch_size": 1, "gradient_accumulation_steps": BATCH},
    "TRL, padding_free": {"padding_free": True, "max_length": None},
}


def write_pairs(file: Path, count: int) -> None:
    """Passages of Python's manual, with lengths that are skewed as those of instruction data are."""
    from pydoc_data.topics import topics

    words, draw = [word for word in " ".join(topics.values()).split() if word.isalpha()], random.Random(0)

    def passage(median: int) -> str:
        start = draw.randrange(len(words) - 200)
        return " ".join(words[start : start + min(200, 1 + int(median * draw.lognormvariate(0, 0.8)))])

    pairs = [{"prompt": passage(30), "completion": " " + passage(40)} for _ in range(count)]
    file.write_text("".join(json.dumps(pair) + "\n" for pair in pairs))


def train_with_trl(pairs: str, settings: dict[str, Any]) -> list[float]:
    import datasets
    import torch
    import transformers
    import trl

    with tempfile.TemporaryDirectory() as folder:
        model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
        arguments = trl.SFTConfig(folder, **EQUAL | settings)
        found = trl.SFTTrainer(model, arguments, train_dataset=datasets.Dataset.from_json(pairs)).train().metrics
    return [found["train_runtime"], found["train_loss"]]


def train_with_ours(pairs: Path, run: Path) -> list[float]:
    settings = [f"model.name={MODEL}", f"data.path={pairs}", f"data.val_path={pairs}", "task.response=completion"]
    settings += [f"train.batch_size={BATCH}", "train.epochs=1", f"optim.lr={RATE}", "schedule.kind=linear"]
    settings += ["schedule.warmup=0", "clip.mode=norm", "eval.splits=[]", "wandb.mode=disabled", f"run.dir={run}"]
    _, peak = python_with_peak("train.py", "--config=configs/finetune.yaml", *settings)
    summary = json.loads((run / "summary.json").read_text())
    return [summary["train_seconds"], summary["metrics"]["train/loss"], peak]


def run() -> None:
    if not importlib.util.find_spec("trl"):
        sys.exit("To compare the speed: pip install trl")
    with tempfile.TemporaryDirectory() as folder:
        write_pairs(pairs := Path(folder, "pairs.jsonl"), EXAMPLES)
        found = {"train.py": (ours := train_with_ours(pairs, Path(folder, "run")))}
        for name, settings in PEERS.items():
            printed, peak = python_with_peak("-m", "benchmarks.finetuning", str(pairs), json.dumps(settings))
            found[name] = [*json.loads(printed.splitlines()[-1]), peak]
    rows = [[name, seconds, ours[0] / seconds, loss, peak] for name, (seconds, loss, peak) in found.items()]
    print_table(["trainer", "seconds", "ours over it", "mean loss", "peak memory, MB"], rows)


if __name__ == "__main__":
    print(json.dumps(train_with_trl(sys.argv[1], json.loads(sys.argv[2]))))
