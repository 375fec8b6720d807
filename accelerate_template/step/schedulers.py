"""What sets the learning rates: the schedule of train.py, or torch schedulers that the task keeps."""

from collections.abc import Iterable
from typing import Any

from torch import nn
from torch.optim.lr_scheduler import LRScheduler

from ..console import warn
from ..model.optim import ParamGroup
from .kept import attributes_of
from .optimizers import PhaseOptimizer


class RateScale:
    """Looks to a schedule like one optimizer with a rate of 1, and scales the real rates by whatever it is set to.

    So each parameter group follows the schedule from its own rate, also a group that the task adds later.
    """

    def __init__(self, optimizers: Iterable[PhaseOptimizer]) -> None:
        self.param_groups: list[ParamGroup] = [_ScalingGroup(list(optimizers))]


class _ScalingGroup(ParamGroup):
    def __init__(self, optimizers: list[PhaseOptimizer]) -> None:
        super().__init__(lr=1.0)
        self.optimizers, self.has_warned = optimizers, False

    def __setitem__(self, key: str, value: Any) -> None:
        super().__setitem__(key, value)
        for optimizer in self.optimizers:
            optimizer.scale_rates(self["lr"])
            if optimizer.has_own_schedule and not self.has_warned:
                self.has_warned = True
                warn("the schedule overwrites the rates that the task sets: use schedule.kind=none")


class TaskSchedulers:
    """For checkpoints: the torch schedulers that a task keeps as attributes, alone or in lists and dicts."""

    def __init__(self, task: nn.Module) -> None:
        self.task = task
        self.schedulers = {name: found for name, found in attributes_of(task).items() if isinstance(found, LRScheduler)}
        self.as_built = {name: _as_text(scheduler.state_dict()) for name, scheduler in self.schedulers.items()}

    def state_dict(self) -> dict[str, Any]:
        now = attributes_of(self.task)
        return {name: [now[name].state_dict(), built] for name, built in self.as_built.items() if name in now}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for name in sorted(self.schedulers.keys() & state.keys()):
            scheduler, (saved, built_before) = self.schedulers[name], state[name]
            changed: list[str] = []
            scheduler.load_state_dict(_without_changed(saved, built_before, self.as_built[name], changed))
            if arguments := [key for key in changed if not key.endswith(("_lrs", "_last_lr"))]:
                rate = scheduler.optimizer.param_groups[0]["lr"]
                warn(f"{type(scheduler).__name__} has another {arguments[0]} now, and goes on from the rate {rate:g}")


def has_own_scheduler(task: nn.Module, phases: Iterable[PhaseOptimizer]) -> bool:
    """Most schedulers, also those of other libraries, leave an `initial_lr` in the groups."""
    is_marked = any("initial_lr" in group for optimizer in phases for group in optimizer.param_groups)
    return is_marked or bool(TaskSchedulers(task).schedulers)


def _as_text(state: dict[str, Any]) -> dict[str, Any]:
    return {key: list(map(_as_text, value)) if key == "_schedulers" else repr(value) for key, value in state.items()}


def _without_changed(saved: Any, built_before: Any, built_now: Any, changed: list[str]) -> dict[str, Any]:
    """Drops the arguments that this launch changed, also from inner schedulers, and adds their names to `changed`."""
    kept = {}
    for key, value in saved.items():
        if key == "_schedulers":
            inner = zip(value, built_before[key], built_now[key], strict=True)
            kept[key] = [_without_changed(*states, changed) for states in inner]
        elif built_before.get(key) == built_now.get(key):
            kept[key] = value
        else:
            changed.append(key)
    return kept
