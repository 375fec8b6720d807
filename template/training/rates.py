"""Learning rates: the `schedule:` section as a function of the step, and a task's own schedulers."""

from itertools import islice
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
        self.first_rates = {
            name: [group.get("initial_lr") for group in each.optimizer.param_groups]
            for name, each in self._find().items()
        }

    def _find(self) -> dict[str, LRScheduler]:
        found: dict[str, LRScheduler] = {}
        for name, value in vars(self.task).items():
            items = value.values() if isinstance(value, dict) else value if isinstance(value, list | tuple) else [value]
            found |= {f"{name}-{n}": each for n, each in enumerate(islice(items, 100)) if isinstance(each, LRScheduler)}
        return found

    def state_dict(self) -> dict[str, Any]:
        return {name: [each.state_dict(), self.first_rates.get(name)] for name, each in self._find().items()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for name, scheduler in self._find().items():
            if name in state:
                saved, first_rates = state[name]
                is_same = first_rates == self.first_rates.get(name)
                scheduler.load_state_dict(saved if is_same else _without_rates(saved))


def _without_rates(state: dict[str, Any]) -> dict[str, Any]:
    """So that a scheduler, and those inside it, keep the rates that this launch gave them."""
    inner = {"_schedulers": list(map(_without_rates, state["_schedulers"]))} if "_schedulers" in state else {}
    return {name: value for name, value in state.items() if name not in ("base_lrs", "max_lrs")} | inner
