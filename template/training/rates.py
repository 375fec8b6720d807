"""Learning rates: the `schedule:` section as a function of the step, and a task's own schedulers."""

from collections.abc import Iterator
from itertools import chain, islice
from types import SimpleNamespace
from typing import Any

from torch import nn
from torch.optim.lr_scheduler import LRScheduler

from ..config.schema import Schedule
from ..task import Task, overrides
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
    """The state of the torch schedulers that a task keeps as attributes, alone or in lists and dicts."""

    def __init__(self, task: Task, optimizers: dict[str, OptimizerGroup]) -> None:
        self.task, found = task, _steppers(vars(task))
        self.schedulers = {name: each for name, each in found.items() if isinstance(each, LRScheduler)}
        self.optimizers = [each for group in optimizers.values() for each in group.optimizers]
        self.known = set(self.schedulers)  # and those that were warned of
        self.as_built = {name: _settings(each.state_dict()) for name, each in self.schedulers.items()}

    def state_dict(self) -> dict[str, Any]:
        now = _steppers(vars(self.task))
        for name, each in now.items():
            if not (name in self.known or each in self.optimizers or overrides(self.task, "get_extra_state")):
                self.known.add(name)
                warn(
                    f"checkpoints will not bring back self.{name.partition('-')[0]}, which is no torch scheduler or "
                    "optimizer from `optimizers`. Keep its state by get_extra_state and set_extra_state"
                )
        return {name: [now[name].state_dict(), built] for name, built in self.as_built.items() if name in now}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for name in sorted(self.schedulers.keys() & state.keys()):
            scheduler, (saved, built_before), changed = self.schedulers[name], state[name], list[str]()
            scheduler.load_state_dict(_without_changed(saved, built_before, self.as_built[name], changed))
            if arguments := [key for key in changed if not key.endswith(("_lrs", "_last_lr"))]:
                rate = scheduler.optimizer.param_groups[0]["lr"]
                warn(f"{type(scheduler).__name__} has another {arguments[0]} now, and goes on from the rate {rate:g}")


def _steppers(attributes: dict[str, Any]) -> dict[str, Any]:
    """Whatever is like a scheduler or an optimizer."""

    def inside(value: Any) -> Iterator[Any]:
        items = value.values() if isinstance(value, dict) else value if isinstance(value, list | tuple) else [value]
        return islice(items, 100)

    return {
        f"{name}-{number}": each
        for name, value in attributes.items()
        for number, each in enumerate(chain.from_iterable(map(inside, inside(value))))
        if hasattr(type(each), "step") and hasattr(type(each), "load_state_dict") and not isinstance(each, nn.Module)
    }


def _settings(state: dict[str, Any]) -> dict[str, Any]:
    """A scheduler's state as text, to compare."""
    return {key: list(map(_settings, value)) if key == "_schedulers" else repr(value) for key, value in state.items()}


def _without_changed(saved: Any, built_before: Any, built_now: Any, changed: list[str]) -> dict[str, Any]:
    """So that a scheduler, and those inside it, keep the arguments that this launch changed. Adds them to `changed`."""
    kept = {}
    for key, value in saved.items():
        if key == "_schedulers":
            inner = zip(value, built_before[key], built_now[key], strict=True)
            kept[key] = [_without_changed(*each, changed) for each in inner]
        elif built_before.get(key) == built_now.get(key):
            kept[key] = value
        else:
            changed.append(key)
    return kept
