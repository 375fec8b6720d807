"""The most memory that any process has in each part of a run of a 170M Llama under FSDP, above an idle process.

`python -m benchmarks.memory NOTES ...` is train.py, which notes its peak in the file NOTES as each part ends.
"""

import functools
import json
import re
import runpy
import sys
import tempfile
from pathlib import Path
from typing import Any

from .measuring import print_table, python

LLAMA = {"vocab_size": 16000, "hidden_size": 1024, "intermediate_size": 2688, "num_hidden_layers": 11}
LLAMA |= {"num_attention_heads": 16}
PARTS = ["start", "training", "saving", "resume", "export"]


def fresh(name: str, saved_config: Any = None) -> Any:
    """A model of that shape from its own constructor."""
    import transformers

    return transformers.LlamaForCausalLM(transformers.LlamaConfig.from_pretrained(name))


def make_llama(folder: Path, shape: dict[str, int]) -> int:
    import tokenizers
    import transformers

    letters = ["<|endoftext|>", *sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())]
    transformers.GPT2Tokenizer(vocab={token: n for n, token in enumerate(letters)}, merges=[]).save_pretrained(folder)
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**shape))
    model.save_pretrained(folder)
    return model.num_parameters()


def note_peaks(notes: str) -> None:
    from accelerate_template.run.run import Run
    from accelerate_template.run.state import State

    def note(part: str) -> None:
        peak = int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0]) * 1024
        Path("/proc/self/clear_refs").write_text("5")  # the peak begins again
        with open(notes, "a") as file:
            print(json.dumps([part, peak]), file=file)

    def noting(owner: Any, name: str, before: str, after: str) -> None:
        original = getattr(owner, name)

        @functools.wraps(original)
        def noted(*args: Any, **kwargs: Any) -> Any:
            note(before)
            result = original(*args, **kwargs)
            note(after)
            return result

        setattr(owner, name, noted)

    noting(State, "resume", "start", "resume")
    noting(Run, "_save", "training", "saving")
    noting(Run, "finish", "training", "export")


def peaks(folder: Path, processes: int, *settings: str) -> dict[str, int]:
    """Of a run that stops after a step, and goes on for two more, with a checkpoint written beside each."""
    found: dict[str, int] = {}
    with tempfile.TemporaryDirectory(dir=folder) as run:
        words = ["--config=configs/finetune.yaml", "distributed.fsdp=true", "wandb.mode=disabled", "checkpoint.every=1"]
        words += ["train.steps=3", f"train.batch_size={processes}", "data.val_fraction=0.01", f"run.dir={run}/run"]
        words += ["task.samples=0"]  # each generated token would gather the whole model
        for limit in ("0.001", "null"):
            python(
                "-m",
                "benchmarks.memory",
                f"{run}/notes",
                *words,
                *settings,
                f"run.time_limit={limit}",
                threads=1,
                processes=processes,
            )
        for part, peak in map(json.loads, Path(run, "notes").read_text().splitlines()):
            found[part] = max(found.get(part, 0), peak)
    return found


def run() -> None:
    with tempfile.TemporaryDirectory() as name:
        folder, rows = Path(name), []
        params = make_llama(folder / "llama", LLAMA)
        make_llama(folder / "idle", LLAMA | {"vocab_size": 300, "hidden_size": 32, "intermediate_size": 32})
        idle = peaks(folder, 4, f"model.name={folder / 'idle'}")["start"]
        for kind, processes in [("pretrained", 4), ("fresh", 4), ("pretrained", 8)]:
            target = ["model._target_=benchmarks.memory.fresh"] * (kind == "fresh")
            found = peaks(folder, processes, *target, f"model.name={folder / 'llama'}")
            units = [4 * params] + [16 * params / processes] * 4
            ratios = [(found[part] - idle) / unit for part, unit in zip(PARTS, units, strict=True)]
            print(kind, processes, ratios, file=sys.stderr)
            rows.append([kind, processes, *ratios, (max(found.values()) - idle) / 2**20])
    print(f"{params:,} parameters. The start is over the weights, and the rest over a share of 16 bytes a parameter.")
    print_table(["model", "processes", *PARTS, "peak, MiB"], rows)


if __name__ == "__main__":
    note_peaks(sys.argv.pop(1))
    runpy.run_path("train.py", run_name="__main__")
