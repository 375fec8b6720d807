"""A task's optimizers, grouped by the phase of the step in which they act."""

import inspect
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from ..console import warn
from ..errors import UserError
from ..model.modules import list_tensors, plain_name, preserving
from ..model.optim import ParamGroup
from ..model.tensor_files import StoredTensor, read_like, read_whole
from ..store.upgrade import upgrade_optimizer

# Keys of ours in a parameter group: its settings when we first saw it, and its rate when we last did.
FIRST, LAST_RATE = "first_settings", "last_lr"


class PhaseOptimizer:
    """The optimizers of one phase, as one. A task without phases has one of these, for all its parameters."""

    reads_lazily = True  # `load_state_dict` takes each tensor as a `StoredTensor`

    def __init__(self, optimizers: list[Optimizer], task: nn.Module, phase: str | None = None) -> None:
        self.optimizers, self.task, self.phase = optimizers, task, phase
        self.lr: float | None = None  # of the first parameter group, as the last step used it
        self.rate_scale: float | None = None  # from the schedule
        self.has_own_schedule = False
        # The loop sets these three, so that a call at the wrong time is skipped or refused.
        self.has_usable_gradients = True
        self.is_accumulating = self.has_partial_gradients = False
        self._first_group_counts = [len(optimizer.param_groups) for optimizer in optimizers]
        self.refresh()
        self._first_frozen = {id(parameter) for parameter in self._parameters if not parameter.requires_grad}

    @property
    def param_groups(self) -> list[ParamGroup]:
        return [group for optimizer in self.optimizers for group in optimizer.param_groups]

    def parameters(self) -> list[Tensor]:
        """Returns what may get a gradient in this phase, as of the last `refresh`."""
        return self._parameters

    def zero_grad(self, set_to_none: bool = True) -> None:
        if self.has_partial_gradients:
            raise UserError("optimizer.zero_grad() would drop earlier micro-batches: call it before the loop over them")
        for optimizer in self.optimizers:
            if type(optimizer).zero_grad is not Optimizer.zero_grad:  # which does only what follows
                optimizer.zero_grad()
        for parameter in self._parameters:  # also those that no optimizer has yet
            parameter.grad = None

    def step(self, *closure: Callable[[], Any]) -> None:
        """Updates the weights, unless the gradient is not finite or the batch had nothing to learn from."""
        if self.is_accumulating:
            raise UserError("optimizer.step() needs the whole batch's gradient: call it after the last micro-batch")
        if not (self.has_usable_gradients or closure):
            return
        self.lr = _rate_of(self.optimizers[0].param_groups[0])
        for optimizer in self.optimizers:
            optimizer.step(*closure)
            for group in optimizer.param_groups:
                group[LAST_RATE] = group.get("lr")

    def refresh(self) -> None:
        """Looks for new parameters and groups, which a task may add at any time."""
        found = [] if self.phase else list_tensors(self.task, "parameters")
        for optimizer in self.optimizers:
            for group in optimizer.param_groups:
                found += group["params"]
                if FIRST not in group:
                    self._adopt(group, optimizer)
        self._parameters = list({id(parameter): parameter for parameter in found}.values())

    def freeze_other_phases(self) -> list[Tensor]:
        """Turns off the gradients of parameters that are not this phase's, and returns those."""
        if not self.phase:
            return []
        self.refresh()
        own = set(map(id, self._parameters))
        others = [weight for weight in list_tensors(self.task, "parameters") if id(weight) not in own]
        return [weight.requires_grad_(False) for weight in others if weight.requires_grad]

    def scale_rates(self, scale: float) -> None:
        """Sets each group's rate to this share of its first one."""
        self.rate_scale = scale
        for group in self.param_groups:
            if "initial_lr" in group or (LAST_RATE in group and group[LAST_RATE] != group.get("lr")):
                self.has_own_schedule = True  # a torch scheduler, or a change since the last step
            self._scale(group)
        self.lr = _rate_of(self.optimizers[0].param_groups[0])

    def other_rates(self) -> Iterator[tuple[str, float]]:
        """Gives the last step's rate of each group that began with another than the first, by its `name` or number."""
        groups = self.param_groups
        for number, group in enumerate(groups):
            if group.get(LAST_RATE) is not None and FIRST in group and group[FIRST]["lr"] != groups[0][FIRST]["lr"]:
                yield str(group.get("name", f"group_{number}")), float(group[LAST_RATE])

    def _scale(self, group: ParamGroup) -> None:
        if self.rate_scale is not None and FIRST in group and (peak := group[FIRST]["lr"]) is not None:
            group["lr"] = group[LAST_RATE] = peak * self.rate_scale

    def _adopt(self, group: ParamGroup, optimizer: Optimizer) -> None:
        arguments = (inspect.signature(type(optimizer)).parameters.keys() & group.keys()) - {"params"}
        settings = {name: group[name] for name in sorted(arguments) if not torch.is_tensor(group[name])}
        group[FIRST] = settings | {"lr": float(group["initial_lr"]) if "initial_lr" in group else _rate_of(group)}
        self._scale(group)

    def state_dict(self) -> dict[str, Any]:
        self.refresh()
        names = {id(parameter): plain_name(name) for name, parameter in self.task.named_parameters()}
        state = {}
        for index, optimizer in enumerate(self.optimizers):
            later_groups = optimizer.param_groups[self._first_group_counts[index] :]
            state[f"{type(optimizer).__name__}-{index}"] = optimizer.state_dict() | {
                "added_groups": [[names.get(id(weight)) for weight in group["params"]] for group in later_groups],
                "is_scheduled": self.rate_scale is not None,
            }
        return state

    def load_state_dict(self, state: dict[str, Any]) -> None:
        by_name = {plain_name(name): parameter for name, parameter in self.task.named_parameters()}
        for index, optimizer in enumerate(self.optimizers):
            saved = upgrade_optimizer(state[f"{type(optimizer).__name__}-{index}"], optimizer, self._first_frozen)
            first_count = self._first_group_counts[index]
            for names in saved.pop("added_groups")[len(optimizer.param_groups) - first_count :]:
                optimizer.add_param_group({"params": [by_name[name] for name in names]})
            was_scheduled = saved.pop("is_scheduled")
            for saved_group, group in zip(saved["param_groups"], optimizer.param_groups[:first_count], strict=False):
                _take_changed_settings(saved_group, group, was_scheduled)
            parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
            for position, parameter in enumerate(parameters):
                values = saved["state"].get(position, {})
                for key, value in values.items():
                    if isinstance(value, Tensor | StoredTensor):
                        values[key] = read_like(value, parameter)
            optimizer.load_state_dict(read_whole(saved))


def _rate_of(group: ParamGroup) -> float | None:
    return None if (rate := group.get("lr")) is None else float(rate)


def _take_changed_settings(saved: ParamGroup, fresh: ParamGroup, was_scheduled: bool) -> None:
    """A setting that this launch's config changes wins over the saved one, which the task may have moved."""
    before, now, rate = saved.get(FIRST, {}), fresh[FIRST], saved.get("lr")
    changed = {name: value for name, value in now.items() if name not in before or before[name] != value}
    saved.update(changed, **{FIRST: now})
    if was_scheduled:  # the saved rate was our schedule's, which may be off now
        saved["lr"] = now["lr"]
    elif "lr" in changed and before.get("lr") and now["lr"] is not None:  # the task's own schedule goes on, scaled
        saved["lr"] = rate * now["lr"] / before["lr"]
        saved.update({name: value for name, value in fresh.items() if name.endswith("_lr")})
    saved.pop(LAST_RATE, None)


def prepare_optimizers(task: Any) -> list[PhaseOptimizer]:
    """Calls the task's `optimizers`, and returns one optimizer for each phase, in the order in which they run."""
    found, task_name = task.optimizers(), type(task).__name__
    has_phases = isinstance(found, dict)
    phases = []
    for phase, own in found.items() if has_phases else [(None, found)]:
        optimizers = list(own) if isinstance(own, list | tuple) else [own]
        is_named = not has_phases or (isinstance(phase, str) and phase)
        if not (is_named and optimizers and all(hasattr(optimizer, "param_groups") for optimizer in optimizers)):
            raise UserError(f"{task_name}.optimizers must return a list of optimizers, or {{name: optimizer or list}}")
        phases.append(PhaseOptimizer(optimizers, task, phase))
    if not phases:
        raise UserError(f"{task_name}.optimizers returned no phase")
    if has_phases:
        _require_phase_argument(task)
    _check_parameters(task, phases)
    for optimizer in _with_modes(phases):
        optimizer.train()
    return phases


def _require_phase_argument(task: nn.Module) -> None:
    try:
        inspect.signature(task.forward).bind("batch", "phase")
    except TypeError:
        raise UserError(
            f"{type(task).__name__} has phases, so it needs `forward(self, batch, phase=None)`: "
            "training passes each phase's name, and evaluation passes none"
        ) from None


def _check_parameters(task: nn.Module, phases: list[PhaseOptimizer]) -> None:
    names = {id(parameter): name for name, parameter in task.named_parameters()}
    owners: dict[int, Optimizer] = {}
    for optimizer in torch_optimizers(phases):
        for parameter in chain.from_iterable(group["params"] for group in optimizer.param_groups):
            other = owners.setdefault(id(parameter), optimizer)
            if other is not optimizer and (hasattr(other, "eval") or hasattr(optimizer, "eval")):
                raise UserError(
                    f"{names.get(id(parameter))} is in two optimizers, which cannot work if one of them puts other "
                    "weights in for evaluation, as the schedule-free ones do"
                )
    if owners.keys() - names.keys():
        warn("an optimizer has a tensor that is no nn.Parameter of the task, so checkpoints will lack its value")


def torch_optimizers(phases: Iterable[PhaseOptimizer]) -> list[Optimizer]:
    return list({id(optimizer): optimizer for phase in phases for optimizer in phase.optimizers}.values())


def _with_modes(phases: Iterable[PhaseOptimizer]) -> list[Any]:
    """Returns optimizers such as the schedule-free ones, which train at one point and evaluate at another."""
    return [found for found in torch_optimizers(phases) if hasattr(found, "train") and hasattr(found, "eval")]


@contextmanager
def evaluation_weights(task: nn.Module, phases: Iterable[PhaseOptimizer]) -> Iterator[bool]:
    """Gives the task the weights to evaluate or export, and tells whether they differ from those that it trains."""
    optimizers = _with_modes(phases)
    with preserving(task, task.named_parameters() if optimizers else ()):  # their own way back rounds
        for optimizer in optimizers:
            optimizer.eval()
        try:
            yield bool(optimizers)
        finally:
            for optimizer in optimizers:
                optimizer.train()


class EvaluationWeights:
    """For checkpoints: the weights that evaluation saw, where an optimizer trains at another point."""

    def __init__(self, task: nn.Module, phases: Sequence[PhaseOptimizer]) -> None:
        self.task, self.phases = task, phases

    def state_dict(self) -> dict[str, Tensor]:
        with evaluation_weights(self.task, self.phases) as differ:
            parameters = self.task.named_parameters() if differ else ()
            return {plain_name(name): parameter.detach().clone() for name, parameter in parameters}

    def load_state_dict(self, state: dict[str, Tensor]) -> None:
        """Training does not need them."""
