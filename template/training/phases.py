"""A task's optimizers, grouped by the phase of the step in which they act."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from ..task import Task
from ..utils import FreezeParameters, UserError, warn
from ..utils.shards import Stored, loaded, shard_like
from ..utils.weights import keeping, list_tensors, plain_name

# Keys of ours in a parameter group: its settings when we first saw it, and its rate when we last did.
FIRST, LAST_RATE = "first_settings", "last_lr"


class OptimizerGroup:
    """The optimizers of one phase, as one. A task without phases has one such group, whose phase is ""."""

    reads_lazily = True  # `load_state_dict` takes `Stored` tensors

    def __init__(self, optimizers: list[Any], task: nn.Module, phase: str = "") -> None:
        self.optimizers, self.task, self.phase = optimizers, task, phase
        self.lr: float | None = None  # of the first parameter group, as the last step used it
        self.factor: float | None = None  # of the schedule
        self.has_own_schedule = False
        self.first_groups = [len(optimizer.param_groups) for optimizer in optimizers]
        self.look_again()
        # compat: begin
        self.first_frozen = {id(each) for each in self.parameters() if not each.requires_grad}
        # compat: end

    @property
    def param_groups(self) -> list[dict[str, Any]]:
        return [group for optimizer in self.optimizers for group in optimizer.param_groups]

    def parameters(self) -> list[Tensor]:
        """What may get a gradient in this phase, as of the last `look_again`."""
        return self._parameters

    def look_again(self) -> None:
        """A task may add parameters and groups at any time."""
        found = [] if self.phase else list_tensors(self.task, "_parameters")
        for optimizer in self.optimizers:
            for group in optimizer.param_groups:
                found += group["params"]
                if FIRST not in group:
                    self._adopt(group, optimizer)
        self._parameters = list({id(each): each for each in found}.values())

    def alone(self) -> AbstractContextManager[None]:
        """In this block, no other phase's parameters get a gradient."""
        if not self.phase:
            return nullcontext()
        self.look_again()
        own = set(map(id, self._parameters))
        return FreezeParameters(each for each in list_tensors(self.task, "_parameters") if id(each) not in own)

    def zero_grad(self) -> None:
        for optimizer in self.optimizers:
            if type(optimizer).zero_grad is not torch.optim.Optimizer.zero_grad:  # which does only what follows
                optimizer.zero_grad()
        for parameter in self._parameters:  # also those that no optimizer has yet
            parameter.grad = None

    def step(self, *closure: Callable[[], Any]) -> None:
        self.lr = _rate(self.optimizers[0].param_groups[0])
        for optimizer in self.optimizers:
            optimizer.step(*closure)
            for group in optimizer.param_groups:
                group[LAST_RATE] = group.get("lr")

    def scale_rates(self, factor: float) -> None:
        """Sets each rate to this share of its first value."""
        self.factor = factor
        for group in self.param_groups:
            if "initial_lr" in group or (LAST_RATE in group and group[LAST_RATE] != group.get("lr")):
                self.has_own_schedule = True  # a torch scheduler, or a change since the last step
            self._scale(group)
        self.lr = _rate(self.optimizers[0].param_groups[0])

    def _scale(self, group: dict[str, Any]) -> None:
        if self.factor is not None and FIRST in group and (peak := group[FIRST]["lr"]) is not None:
            group["lr"] = group[LAST_RATE] = peak * self.factor

    def _adopt(self, group: dict[str, Any], optimizer: Any) -> None:
        names = inspect.signature(type(optimizer)).parameters.keys() & group.keys() - {"params"}
        settings = {name: group[name] for name in sorted(names) if not torch.is_tensor(group[name])}
        group[FIRST] = settings | {"lr": float(group["initial_lr"]) if "initial_lr" in group else _rate(group)}
        self._scale(group)

    def state_dict(self) -> dict[str, Any]:
        self.look_again()
        names = {id(each): plain_name(name) for name, each in self.task.named_parameters()}
        state = {}
        for index, optimizer in enumerate(self.optimizers):
            later = optimizer.param_groups[self.first_groups[index] :]
            added = [[names.get(id(each)) for each in group["params"]] for group in later]
            state[f"{type(optimizer).__name__}-{index}"] = optimizer.state_dict() | {
                "added_groups": added,
                "is_scheduled": self.factor is not None,
            }
        return state

    def load_state_dict(self, state: dict[str, Any]) -> None:
        named = {plain_name(name): each for name, each in self.task.named_parameters()}
        for index, optimizer in enumerate(self.optimizers):
            saved, first = state[f"{type(optimizer).__name__}-{index}"], self.first_groups[index]
            # compat: begin
            if "added_groups" not in saved:
                saved = _with_frozen(saved, optimizer, self.first_frozen) | {"added_groups": []}
            # compat: end
            for names in saved.pop("added_groups")[len(optimizer.param_groups) - first :]:
                optimizer.add_param_group({"params": [named[name] for name in names]})
            is_scheduled = saved.pop("is_scheduled", True)
            for saved_group, group in zip(saved["param_groups"], optimizer.param_groups[:first], strict=False):
                _take_changed_settings(saved_group, group, is_scheduled)
            parameters = [each for group in optimizer.param_groups for each in group["params"]]
            for position, like in enumerate(parameters):
                values = saved["state"].get(position, {})
                values.update({key: shard_like(each, like) for key, each in values.items() if _is_tensor(each)})
            optimizer.load_state_dict(loaded(saved))


def _is_tensor(value: Any) -> bool:
    return isinstance(value, Tensor | Stored)


def _rate(group: dict[str, Any]) -> float | None:
    return None if (rate := group.get("lr")) is None else float(rate)


def _take_changed_settings(saved: dict[str, Any], fresh: dict[str, Any], is_scheduled: bool) -> None:
    """A setting that this launch's config changes wins over the saved one, which the task may have moved."""
    before, now, rate = saved.get(FIRST, {}), fresh[FIRST], saved.get("lr")
    changed = {name: value for name, value in now.items() if name not in before or before[name] != value}
    saved.update(changed, **{FIRST: now})
    if is_scheduled:  # the saved rate was our schedule's, which may be off now
        saved["lr"] = now["lr"]
    elif "lr" in changed and before.get("lr") and now["lr"] is not None:  # the task's own schedule goes on, scaled
        saved["lr"] = rate * now["lr"] / before["lr"]
        saved.update({name: value for name, value in fresh.items() if name.endswith("_lr")})
    saved.pop(LAST_RATE, None)


# compat: begin
def _with_frozen(saved: dict[str, Any], optimizer: Any, frozen: set[int]) -> dict[str, Any]:
    """Release 0.1 left frozen parameters, and groups of only such, out of an optimizer. State goes by position."""
    groups, saved_groups = optimizer.param_groups, saved["param_groups"]
    if [len(each["params"]) for each in saved_groups] == [len(each["params"]) for each in groups]:
        return saved
    parameters = [each for group in groups for each in group["params"]]
    positions = [position for position, each in enumerate(parameters) if id(each) not in frozen]
    if len(positions) != sum(len(each["params"]) for each in saved_groups):
        raise ValueError("it has other parameters")
    fresh, remaining = optimizer.state_dict()["param_groups"], iter(saved_groups)
    fresh = [
        next(remaining) | {"params": each["params"]} if {*each["params"]} & {*positions} else each for each in fresh
    ]
    return saved | {"state": {positions[key]: value for key, value in saved["state"].items()}, "param_groups": fresh}


# compat: end
def build_optimizers(task: Task) -> dict[str, OptimizerGroup]:
    """By phase, in the order in which the phases run."""
    found, name = task.optimizers(), type(task).__name__
    groups = {}
    for phase, own in found.items() if isinstance(found, dict) else [("", found)]:
        optimizers = list(own) if isinstance(own, list | tuple) else [own]
        is_named = isinstance(phase, str) and (phase or not isinstance(found, dict))
        if not (is_named and optimizers and all(hasattr(each, "param_groups") for each in optimizers)):
            raise UserError(f"{name}.optimizers must return a list of optimizers, or {{name: optimizer or list}}")
        groups[phase] = OptimizerGroup(optimizers, task, phase)
    if not groups:
        raise UserError(f"{name}.optimizers returned no phase")
    if "" not in groups:
        _require_phase_argument(task)
    _check_parameters(task, list(groups.values()))
    for optimizer in _switching(groups):
        optimizer.train()
    return groups


def _require_phase_argument(task: Task) -> None:
    try:
        inspect.signature(task.forward).bind("batch", "phase")
    except TypeError:
        raise UserError(
            f"{type(task).__name__} has phases, so it needs `forward(self, batch, phase=None)`: "
            "training passes each phase's name, and evaluation passes none"
        ) from None


def _check_parameters(task: Task, groups: list[OptimizerGroup]) -> None:
    names = {id(each): name for name, each in task.named_parameters()}
    owners: dict[int, Any] = {}
    for optimizer in [each for group in groups for each in group.optimizers]:
        for key in [id(each) for group in optimizer.param_groups for each in group["params"]]:
            other = owners.setdefault(key, optimizer)
            if other is not optimizer and (hasattr(other, "eval") or hasattr(optimizer, "eval")):
                raise UserError(
                    f"{names.get(key)} is in two optimizers, which cannot work if one of them puts other weights in "
                    "for evaluation, as the schedule-free ones do"
                )
    if owners.keys() - names.keys():
        warn("an optimizer has a tensor that is no nn.Parameter of the task, so checkpoints will lack its value")


def _switching(groups: dict[str, OptimizerGroup]) -> list[Any]:
    """Optimizers with `train` and `eval`, such as the schedule-free ones, which train at one point and use another."""
    found = {id(each): each for group in groups.values() for each in group.optimizers}
    return [each for each in found.values() if hasattr(each, "train") and hasattr(each, "eval")]


@contextmanager
def weights_to_use(task: Task, groups: dict[str, OptimizerGroup]) -> Iterator[bool]:
    """Gives the task the weights to evaluate or export, and tells whether they differ from those it trains."""
    optimizers = _switching(groups)
    with keeping(task, task.named_parameters() if optimizers else ()):  # their own way back rounds
        for optimizer in optimizers:
            optimizer.eval()
        yield bool(optimizers)
        for optimizer in optimizers:
            optimizer.train()
