"""The calls of the train.py and plan.py of release 0.2, on today's loop."""

import functools
import importlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import ModuleType
from typing import TYPE_CHECKING, Any

from ..config.schema import Config, Schedule
from ..data.loader import Batch
from ..errors import UserError
from ..log.logger import phase_key
from ..project import project_package
from ..run import Launch, launch_run
from ..step.gradients import GradientAccumulator, StepResult
from ..step.loop import Flags, Loop, Parts
from ..step.optimizers import PhaseOptimizer, RateScale, prepare_optimizers
from ..task import Task

if TYPE_CHECKING:
    from accelerate import Accelerator


def project_utilities() -> ModuleType:
    """Released scripts have the library call the schedules and the timer, which are the project's now."""
    return importlib.import_module(f"{project_package()}.utils")


class Accumulator(GradientAccumulator):
    loss = GradientAccumulator.summed_loss
    finish = GradientAccumulator.all_reduce


def build_optimizers(task: Task) -> dict[str, PhaseOptimizer]:
    optimizers = {optimizer.phase or "": optimizer for optimizer in prepare_optimizers(task)}
    for optimizer in optimizers.values():
        vars(optimizer)["alone"] = functools.partial(_alone, optimizer)
    return optimizers


@contextmanager
def _alone(optimizer: PhaseOptimizer) -> Iterator[None]:
    frozen = optimizer.freeze_other_phases()
    yield
    for parameter in frozen:
        parameter.requires_grad_(True)


def build_schedule(settings: Schedule, optimizers: dict[str, PhaseOptimizer], steps: int) -> Callable[[float], None]:
    if settings.kind == "none":
        return lambda step: None
    rates, warmup = RateScale(optimizers.values()), round(settings.warmup * (steps if settings.warmup < 1 else 1))
    if settings.kind == "cosine":
        return project_utilities().cosine_lr(rates, 1.0, warmup, steps, settings.floor)
    decay = {"wsd": settings.decay, "linear": 1, "constant": 0}[settings.kind]
    return project_utilities().wsd_lr(rates, 1.0, warmup, steps, decay * steps, settings.floor)


@contextmanager
def open_run(config: Config, accelerator: "Accelerator") -> Iterator["Run"]:
    if config.run.replay:
        raise UserError("this train.py is that of release 0.2, which does not know run.replay: use today's")
    with launch_run(config, accelerator) as launch:
        launch.finishes_by_itself = False
        yield Run(launch)


class Run:
    """train.py calls the methods in this order: `begin`; `batches`, and for each `news` to `save`; `finish`."""

    loop: Loop

    def __init__(self, launch: Launch) -> None:
        self.launch, self.config, self.was_finished = launch, launch.config, launch.is_finished
        self.has_updated = False
        if not self.was_finished:
            self.task, self.progress = launch.task, launch.setup.progress

    def begin(
        self,
        optimizers: dict[str, PhaseOptimizer],
        clippers: dict[str, Any],
        gradients: Accumulator,
        ema: Any,
        timer: Any,
        **yours: Any,
    ) -> None:
        self.optimizers = optimizers
        parts = Parts(list(optimizers.values()), list(map(clippers.get, optimizers)), gradients, ema, timer, yours)
        self.loop = self.launch.start_with(parts, check_calls=False)

    def batches(self) -> Iterator[Batch]:
        for batch in self.loop.steps():
            self.has_updated = False
            yield batch

    def news(self) -> Flags:
        return self.loop.own_flags()

    def record(self, phase: str, outcome: StepResult, **update: Any) -> None:
        self.has_updated |= outcome.usable
        self.loop.results.pop(self.optimizers[phase], None)  # each call counts
        self.loop.record(self.optimizers[phase], outcome)
        if outcome.sums:
            self.loop.window.updates |= {phase_key(name, phase): value for name, value in update.items()}
            if (threshold := update.get("clip_threshold")) is not None:
                self.loop.window.add_clip(phase, outcome.grad_norm, threshold, self.config.clip.mode == "auto")

    def advance(self) -> None:
        self.loop.count_step()

    @property
    def is_time_to_evaluate(self) -> bool:
        return self.loop.evaluation_is_due()

    def evaluate(self) -> None:
        self.loop.evaluate()

    def log(self) -> None:
        self.progress.is_pending = False
        self.loop.write_log()

    def save(self) -> None:
        self.progress.is_pending = False
        self.loop.save()

    def finish(self) -> dict[str, Any]:
        return self.launch.summary() if self.was_finished else self.loop.finish()
