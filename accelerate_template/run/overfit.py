"""train.overfit: the first check for a new task, which must learn one batch by heart. It writes nothing."""

import copy
import math
from collections.abc import Iterator
from typing import Any, NoReturn

from ..config.schema import Config, Schedule
from ..console import say
from ..data.batch import Batch
from ..distributed.fsdp import local_part
from ..distributed.group import all_gather_object
from ..errors import RunError
from ..model.metrics import averages
from ..step.gradients import StepResult
from ..step.optimizers import PhaseOptimizer
from .loop import Loop
from .non_finite_watch import NonFiniteWatch
from .setup import Setup
from .state import Parts

OVERFIT_STEPS = 200


def config_for_overfit(config: Config) -> Config:
    """Returns the config as it is, unless it asks for this check."""
    if not config.train.overfit:
        return config
    budget = {"steps": OVERFIT_STEPS, "epochs": None, "time": None, "rollouts": None}
    train = config.train.model_copy(update=budget | {"max_bad_steps": OVERFIT_STEPS, "compile": False})
    is_scheduled = config.schedule.kind != "none"
    schedule = Schedule(kind="cosine", warmup=0.05, decay=0, floor=0.5) if is_scheduled else config.schedule
    return config.model_copy(update={"train": train, "schedule": schedule})


class OverfitCheck(Loop):
    def __init__(self, setup: Setup, parts: Parts, loop_code: str | None) -> None:
        super().__init__(setup, parts, loop_code)
        self._has_passed = False
        self.progress.rollouts = None  # so that the first one is not used up
        self.losses: dict[str | None, list[float]] = {}  # by phase
        self.without_gradient = {name for name, weight in self.task.named_parameters() if weight.requires_grad}
        self.watch = NonFiniteWatch(self.task)

    def load(self) -> Iterator[Batch]:
        batch = next(super().load())
        while True:
            self.watch.begin(batch)
            yield copy.deepcopy(batch)  # `forward` may change it

    def after_pass(self, optimizer: PhaseOptimizer, result: StepResult) -> None:
        if not result.sums:
            return
        self.losses.setdefault(optimizer.phase, []).append(loss := averages(result.sums)["loss"])
        if not result.items:
            _fail(["the first batch has nothing to learn from: the count of its loss is 0"])
        if not math.isfinite(loss) or not (result.usable or self.gradients.guard.fp16):
            _fail([f"at step {self.progress.step + 1}, {self.watch.first() or 'the gradient'} is not finite"])
        for name, parameter in self.task.named_parameters():
            if name in self.without_gradient and parameter.grad is not None and local_part(parameter.grad).any():
                self.without_gradient.remove(name)

    def should_evaluate(self) -> bool:
        return False

    def should_end(self) -> bool:
        return self.progress.done == 1

    def after_step(self) -> None:
        if self.progress.step % 50 == 1 or self.progress.step == OVERFIT_STEPS:
            losses = [f"{phase or ''} loss {losses[-1]:.4g}".strip() for phase, losses in self.losses.items()]
            say(f"step {self.progress.step:>3}  {'  '.join(losses)}")

    def finish(self) -> dict[str, Any]:
        if not self._has_passed:
            self._judge()
            self._has_passed = True
        return {"status": "passed", "step": OVERFIT_STEPS}

    def _judge(self) -> None:
        findings = []
        # Phases often work against each other, as a GAN's do, so their losses need not fall.
        if (losses := self.losses.get(None)) and min(losses[-10:]) > losses[0] - abs(losses[0]) / 2:
            findings.append(
                f"the loss went from {losses[0]:.4g} to {losses[-1]:.4g} and did not halve: "
                "check optim.lr, and that the inputs determine the targets"
            )
        if names := set.intersection(*all_gather_object(self.without_gradient)):
            findings.append(f"these parameters never got a gradient: {', '.join(sorted(names))}")
        if findings:
            _fail(findings)
        learns = "The task learns one batch: the loss falls," if losses else "The phases ran on one batch:"
        say(f"{learns} every parameter gets a gradient, and all is finite.")


def _fail(findings: list[str]) -> NoReturn:
    raise RunError("\n  - ".join(["the task did not pass the check on one batch:", *findings]))
