"""Learning rates: the `schedule:` section as a function of the step, and a task's own schedulers."""

from itertools import takewhile
from types import SimpleNamespace
from typing import Any

from torch.optim.lr_scheduler import LRScheduler

from ..config.schema import Schedule
from ..utils import cosine_lr, warn, wsd_lr
from ..utils.schedules import Adjust
from .phases import OptimizerGroup


def build_schedule(settings: Schedule, optimizers: dict[str, OptimizerGroup], steps: int) -> Adjust:
    """Returns `adjust(step)`, which sets each parameter group's rate to a share of its peak."""
    if settings.kind == "none":
        return lambda step: None
    unit = SimpleNamespace(param_groups=[{"lr": 1.0}])  # its rate is the share, also for groups that come later
    warmup = round(settings.warmup * steps if settings.warmup < 1 else settings.warmup)
    if settings.kind == "cosine":
        adjust_unit = cosine_lr(unit, 1.0, warmup, steps, settings.floor)
    else:
        decay = {"wsd": settings.decay, "linear": 1, "constant": 0}[settings.kind]
        adjust_unit = wsd_lr(unit, 1.0, warmup, steps, decay * steps, settings.floor)
    has_warned = False

    def adjust(step: float) -> None:
        nonlocal has_warned
        adjust_unit(step)
        for optimizer in optimizers.values():
            optimizer.scale_rates(unit.param_groups[0]["lr"])
            if optimizer.has_own_schedule and not has_warned:
                has_warned = True
                warn(f"the {settings.kind} schedule overwrites the rates that the task sets: use schedule.kind=none")

    return adjust


class OwnSchedulers:
    """The state of the torch schedulers that a task keeps as attributes, alone or in a list or dict."""

    def __init__(self, task: object) -> None:
        self.task = task

    def _find(self) -> dict[str, LRScheduler]:
        found = {}
        for name, value in vars(self.task).items():
            items = value.values() if isinstance(value, dict) else value if isinstance(value, list | tuple) else [value]
            for index, scheduler in enumerate(takewhile(lambda each: isinstance(each, LRScheduler), items)):
                found[f"{name}-{index}"] = scheduler
        return found

    def state_dict(self) -> dict[str, Any]:
        return {name: scheduler.state_dict() for name, scheduler in self._find().items()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for name, scheduler in self._find().items():
            if name in state:
                scheduler.load_state_dict(state[name])
