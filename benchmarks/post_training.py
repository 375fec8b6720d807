"""DPO and GRPO beside TRL, what GRPO teaches a real model, and PPO's returns.

`python -m benchmarks.post_training` is TRL's side of the timing, which prints its seconds.
"""

import copy
import importlib.util
import json
import sys
import tempfile
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from template.tasks.grpo import only_the_answer

from .finetuning import MODEL
from .measuring import ROOT, print_table, python, train
from accelerate_template import load_config
from accelerate_template.task import build_task

GRPO, DPO, TIMED_ROLLOUTS = "configs/grpo.yaml", "configs/dpo.yaml", 4
ON_THE_CPU = {
    "use_cpu": True,
    "bf16": False,
    "gradient_checkpointing": False,
    "save_strategy": "no",
    "report_to": "none",
}


def rows_of(name: str) -> list[dict[str, Any]]:
    return [json.loads(line) for line in (ROOT / "data" / name).read_text().splitlines()]


def grpo_trainer(model: Any, folder: str, peft_config: Any = None, **settings: Any) -> Any:
    import datasets
    import trl

    def reward(completions: list[Any], answer: list[str], **_: Any) -> list[float]:
        pairs = zip(completions, answer, strict=True)
        return [only_the_answer(turns[0]["content"], {"answer": right}) for turns, right in pairs]

    ours = load_config([GRPO])
    equal = {"per_device_train_batch_size": ours.train.batch_size, "num_generations": ours.task["group_size"]}
    equal |= {
        "max_completion_length": ours.task["max_new_tokens"],
        "loss_type": "bnpo",
        "use_bias_correction_kl": False,
    }
    prompts = [{"prompt": row["messages"], "answer": row["answer"]} for row in rows_of("questions.jsonl")]
    arguments = trl.GRPOConfig(folder, **ON_THE_CPU, **equal, **settings)
    return trl.GRPOTrainer(model, reward, arguments, datasets.Dataset.from_list(prompts), peft_config=peft_config)


def trl_seconds() -> float:
    """The rate is 0 on both sides, so that the answers stay equally long."""
    import peft
    import transformers

    rank = load_config([GRPO]).task["lora_rank"]
    lora = peft.LoraConfig(task_type="CAUSAL_LM", r=rank, lora_alpha=2 * rank, target_modules="all-linear")
    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    with tempfile.TemporaryDirectory() as folder:
        return (
            grpo_trainer(model, folder, lora, max_steps=TIMED_ROLLOUTS, learning_rate=0)
            .train()
            .metrics["train_runtime"]
        )


def moved_task(config: str, *settings: str) -> tuple[Any, Any, Any]:
    """Returns our task after a random change of its weights, a copy of its model, and a copy from before."""
    task: Any = build_task(load_config([config], [f"model.name={MODEL}", "task.lora_rank=null", *settings]))
    reference = copy.deepcopy(task.model)
    with torch.no_grad():
        for weight in task.model.parameters():
            weight += 1e-3 * torch.randn_like(weight)
    return task, copy.deepcopy(task.model), reference


def gaps(task: Any, examples: list[Any], their_loss: Tensor, their_model: Any) -> list[float]:
    total, count = task(task.collate(examples))["loss"]
    ours, theirs = (
        torch.cat([gradient.flatten() for gradient in torch.autograd.grad(loss, list(model.parameters()))]).double()
        for loss, model in [(total / count, task.model), (their_loss, their_model)]
    )
    loss = (total / count).item()
    return [loss, abs(loss - their_loss.item()), ((ours - theirs).norm() / theirs.norm()).item()]


def dpo_gaps(folder: str) -> list[float]:
    import datasets
    import trl

    task, model, reference = moved_task(DPO, "data.val_path=data/preferences.jsonl")
    pairs = datasets.Dataset.from_list(rows_of("preferences.jsonl")[:4])
    trainer = trl.DPOTrainer(
        model, reference, trl.DPOConfig(folder, beta=task.settings.beta, **ON_THE_CPU), None, pairs
    )
    loss = trainer.compute_loss(model, trainer.data_collator(list(trainer.train_dataset)))
    return gaps(task, [task.dataset("train")[index] for index in range(4)], loss, model)


def grpo_gaps(folder: str) -> list[float]:
    """Takes a rollout of ours, whose old probabilities are shifted so that some tokens are clipped."""
    task, model, reference = moved_task(GRPO, "task.beta=0.1", "task.prompts=2", "task.group_size=4", "task.epochs=2")
    examples = task.dataset("train").collect(0)
    for example in examples:
        example["log_probs"] += 0.3 * torch.randn(len(example["log_probs"])).numpy()

    def padded(rows: list[Any], side: str = "right") -> Tensor:
        return torch.nn.utils.rnn.pad_sequence(list(map(torch.as_tensor, rows)), True, padding_side=side)

    prompts = [example["tokens"][: -len(example["log_probs"])] for example in examples]
    completions = [example["tokens"][-len(example["log_probs"]) :] for example in examples]
    batch = {"prompt_ids": padded(prompts, "left"), "prompt_mask": padded([own * 0 + 1 for own in prompts], "left")}
    batch |= {"completion_ids": padded(completions), "completion_mask": padded([own * 0 + 1 for own in completions])}
    batch["old_per_token_logps"] = padded([example["log_probs"] for example in examples])
    batch["advantages"] = torch.tensor([example["advantage"] for example in examples])
    with torch.no_grad():
        logits = [reference(torch.tensor(example["tokens"][None, :-1])).logits[0] for example in examples]
    batch["ref_per_token_logps"] = padded(
        [rows[-len(own) :].log_softmax(1)[range(len(own)), own] for rows, own in zip(logits, completions, strict=True)]
    )
    trainer = grpo_trainer(model, folder, beta=0.1)
    return gaps(task, examples, trainer.compute_loss(model.eval(), batch), model)


def beside_trl(repeats: int) -> None:
    if not importlib.util.find_spec("trl"):
        sys.exit("To compare: pip install trl")
    with tempfile.TemporaryDirectory() as folder:
        rows = [["DPO", *dpo_gaps(folder)], ["GRPO", *grpo_gaps(folder)]]
    print_table(["method", "loss", "gap to TRL's", "relative gap of the gradients"], rows)
    settings, rounds = [f"--config={GRPO}", f"train.rollouts={TIMED_ROLLOUTS}", "optim.lr=0", "eval.splits=[]"], []
    for _ in range(repeats):
        theirs = float(python("-m", "benchmarks.post_training").splitlines()[-1])
        rounds.append((train(*settings)[0]["train_seconds"], theirs))
    ours, theirs = (min(times) / TIMED_ROLLOUTS for times in zip(*rounds, strict=True))
    print_table(["seconds for a rollout and its update", "TRL", "ratio"], [[ours, theirs, ours / theirs]])


def grpo_result() -> None:
    with tempfile.TemporaryDirectory() as folder:
        for name, more in {"before": ["optim.lr=0", "train.rollouts=1"], "after": []}.items():
            run = Path(folder, name)
            python("train.py", f"--config={GRPO}", *more, "wandb.mode=disabled", f"run.dir={run}")
            lines = [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]
            print_table(
                ["step", "val/reward"], [[line["step"], line["val/reward"]] for line in lines if "val/reward" in line]
            )
            print(name, (run / f"media/val/samples/step-{lines[-1]['step']}.txt").read_text())
            print(f"{json.loads((run / 'summary.json').read_text())['wall_seconds']:.0f} s in all")


def ppo_returns(seeds: int = 5) -> None:
    summaries = [train("--config=configs/ppo.yaml", f"seed={seed}", "eval.every=500")[0] for seed in range(seeds)]
    rows = [[seed, found["metrics"]["val/return"], found["wall_seconds"]] for seed, found in enumerate(summaries)]
    print_table(["seed", "val/return", "seconds in all"], rows)


if __name__ == "__main__":
    print(trl_seconds())
