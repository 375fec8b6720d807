"""The first check for a new task: can the step in train.py learn one batch by heart?"""

import copy
import functools
import math
from collections.abc import Iterator
from contextlib import ExitStack
from typing import Any

import torch
from accelerate import Accelerator
from torch.utils._pytree import tree_leaves

from ..config import Config
from ..config.schema import Schedule
from ..data.loader import Batch
from ..training.accumulation import Outcome
from ..training.results import averages
from ..utils import RunError, say
from ..utils.processes import from_each_process
from ..utils.shards import local_part
from .launch import Run

STEPS = 200


class OverfitCheck(Run):
    """A run that repeats its first batch, writes nothing, and raises if it finds something wrong."""

    def __init__(self, config: Config, accelerator: Accelerator, on_exit: ExitStack) -> None:
        budget = {"steps": STEPS, "epochs": None, "time": None, "max_bad_steps": STEPS, "compile": False}
        changes: dict[str, Any] = {"train": config.train.model_copy(update=budget)}
        if config.schedule.kind != "none":
            changes["schedule"] = Schedule(kind="cosine", warmup=0.05, decay=0, floor=0.5)
        super().__init__(config.model_copy(update=changes), accelerator, on_exit)
        self.losses: dict[str, list[float]] = {}  # by phase
        self.without_gradient = {name for name, each in self.task.named_parameters() if each.requires_grad}
        self.not_finite: list[str] = []  # in this step, in order
        for name, module in self.task.named_modules():
            module.register_forward_hook(functools.partial(self._watch, name))

    def _open_folder(self) -> None:
        self.scoring.is_untried = False

    def _load(self) -> Iterator[Batch]:
        batch = next(self.loader.load(self.accelerator.device))
        while True:
            self.not_finite = [] if _is_finite([part.data for part in batch.parts]) else ["the batch itself"]
            yield copy.deepcopy(batch)  # `forward` may change it

    def _watch(self, name: str, module: torch.nn.Module, inputs: Any, output: Any) -> None:
        if not _is_finite(output):
            self.not_finite.append(f"the output of {name or 'forward'} ({type(module).__name__})")

    def record(self, phase: str, outcome: Outcome, **update: Any) -> None:
        self.has_updated |= outcome.usable
        if not outcome.sums:
            return
        self.losses.setdefault(phase, []).append(loss := averages(outcome.sums)["loss"])
        if not outcome.items:
            _fail(["the first batch has nothing to learn from: the count of its loss is 0"])
        if not math.isfinite(loss) or not (outcome.usable or self.gradients.guard.fp16):
            places = [place for each in from_each_process(self.not_finite) for place in each]
            _fail([f"at step {self.progress.step + 1}, {(places or ['the gradient'])[0]} is not finite"])
        for name, parameter in self.task.named_parameters():
            if name in self.without_gradient and parameter.grad is not None and local_part(parameter.grad).any():
                self.without_gradient.remove(name)

    @property
    def is_time_to_evaluate(self) -> bool:
        return False

    def log(self) -> None:
        if self.progress.step % 50 == 1 or self.progress.step == STEPS:
            losses = "  ".join(f"{phase} loss {each[-1]:.4g}".strip() for phase, each in self.losses.items())
            say(f"step {self.progress.step:>3}  {losses}")

    def save(self) -> None:
        """Nothing is written."""

    def finish(self) -> dict[str, Any]:
        findings = []
        # Phases often work against each other, as a GAN's do, so their losses need not fall.
        if (losses := self.losses.get("")) and min(losses[-10:]) > losses[0] - abs(losses[0]) / 2:
            findings.append(
                f"the loss went from {losses[0]:.4g} to {losses[-1]:.4g} and did not halve: "
                "check optim.lr, and that the inputs determine the targets"
            )
        if names := set.intersection(*from_each_process(self.without_gradient)):
            findings.append(f"these parameters never got a gradient: {', '.join(sorted(names))}")
        if findings:
            _fail(findings)
        learns = "The task learns one batch: the loss falls," if losses else "The phases ran on one batch:"
        say(f"{learns} every parameter gets a gradient, and all is finite.")
        return {"status": "passed", "step": STEPS}


def _fail(findings: list[str]) -> None:
    raise RunError("\n  - ".join(["the task did not pass the check on one batch:", *findings]))


def _is_finite(value: Any) -> bool:
    return all(leaf.to_dense().isfinite().all() for leaf in tree_leaves(value) if isinstance(leaf, torch.Tensor))
