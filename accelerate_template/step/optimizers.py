"""A task's optimizers, grouped by the phase of the step in which they act."""

import inspect
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from ..errors import UserError
from ..model.grad import Gradients, take_gradients
from ..model.modules import list_tensors, plain_name
from ..model.optim import ParamGroup
from ..model.tensor_files import StoredTensor, read_like, read_whole
from ..store.upgrade import upgrade_optimizer
from .optimizer_state import (
    FIRST,
    LAST_RATE,
    fit_to_copies,
    parameters_of,
    places_of_copies,
    take_changed_settings,
    undo_casts,
)


class PhaseOptimizer:
    """The optimizers of one phase, as one. A task without phases has one of these, for all its parameters."""

    reads_lazily = True  # `load_state_dict` takes each tensor as a `StoredTensor`

    def __init__(self, optimizers: list[Optimizer], task: nn.Module, phase: str | None = None) -> None:
        self.optimizers, self.task, self.phase = optimizers, task, phase
        self.lr: float | None = None  # of the first parameter group, as the last step used it
        self.rate_scale: float | None = None  # from the schedule
        self.has_own_schedule = self.ignores_schedule = False
        self.has_stepped = False  # since the last pass
        self.has_unused_gradients = False  # when that pass began, from an earlier one
        self.was_emptied = False  # by `zero_grad`, in this step
        self.has_carried_into_step = False  # a gradient that this step may need
        self.carries_over = False  # train.py has kept a gradient beyond an update
        self.dropped: list[int] = []  # the places of the parameters whose gradient we took away, until `zero_grad`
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
                optimizer.zero_grad(*([] if set_to_none else [False]))
        for place in () if set_to_none else self.dropped:
            self._parameters[place].grad = torch.zeros_like(self._parameters[place])
        for parameter in self._parameters:  # also those that no optimizer has yet
            parameter.grad = None if set_to_none or parameter.grad is None else parameter.grad.detach().zero_()
        self.was_emptied, self.dropped = set_to_none, []
        self.has_carried_into_step &= not set_to_none

    def begin_step(self) -> None:
        self.has_carried_into_step = self.may_need_gradients and bool(self._places_with_gradients())
        self.was_emptied = False

    def begin_pass(self) -> Gradients:
        """Takes away what is in `.grad`, and returns it."""
        if self.dropped:
            raise UserError(
                "this step adds to the gradient of the last update, which is gone after a resume and under FSDP. "
                "Call optimizer.zero_grad() first, or keep a copy of the gradient"
            )
        taken = take_gradients(self._parameters)
        self.has_carried_into_step &= bool(taken)
        self.has_unused_gradients = bool(taken) and self.has_usable_gradients and not self.has_stepped
        self.carries_over |= self.has_stepped and bool(taken) and not self.was_emptied
        self.is_accumulating, self.has_stepped = True, False
        return taken

    @property
    def may_need_gradients(self) -> bool:
        """False in the usual loop, where each step empties `.grad` and then updates."""
        return self.carries_over or not (self.has_stepped and self.was_emptied)

    def free_gradients(self) -> None:
        if not self.may_need_gradients:
            self.dropped = self._places_with_gradients()
            take_gradients(self._parameters)

    def _places_with_gradients(self) -> list[int]:
        return [place for place, parameter in enumerate(self._parameters) if parameter.grad is not None]

    def step(self, *closure: Callable[[], Any]) -> None:
        """Updates the weights, unless the gradient is not finite or the batch had nothing to learn from."""
        if self.is_accumulating:
            raise UserError("optimizer.step() needs the whole batch's gradient: call it after the last micro-batch")
        self.has_stepped = True
        if not (self.has_usable_gradients or closure):
            return
        self.lr = _rate_of(self.optimizers[0].param_groups[0])
        for optimizer in self.optimizers:
            optimizer.step(*closure)
            for group in optimizer.param_groups:
                group[LAST_RATE] = group.get("lr")
        self.has_stepped = True  # a closure has made passes since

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
        if self.ignores_schedule:
            return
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
                "copies": places_of_copies(optimizer, self.task),
                "weight_types": [str(weight.dtype) for weight in parameters_of(optimizer)],
            }
        return state | {"grad": self._gradient_state()}

    def _gradient_state(self) -> dict[str, Any]:
        places, is_needed = self._places_with_gradients(), self.may_need_gradients
        return {
            "held": {place: self._parameters[place].grad for place in places if is_needed},
            "dropped": self.dropped + ([] if is_needed else places),
            "flags": [self.carries_over, self.has_stepped],
        }

    def _load_gradients(self, state: dict[str, Any]) -> None:
        self.refresh()
        self.dropped, (self.carries_over, self.has_stepped) = state["dropped"], state["flags"]
        for place, gradient in state["held"].items():
            parameter = self._parameters[place]
            parameter.grad = read_like(gradient, parameter).to(parameter.device, parameter.dtype)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        by_name = {plain_name(name): parameter for name, parameter in self.task.named_parameters()}
        for index, optimizer in enumerate(self.optimizers):
            saved = upgrade_optimizer(state[f"{type(optimizer).__name__}-{index}"], optimizer, self._first_frozen)
            first_count = self._first_group_counts[index]
            for names in saved.pop("added_groups")[len(optimizer.param_groups) - first_count :]:
                optimizer.add_param_group({"params": [by_name[name] for name in names]})
            fit_to_copies(saved, optimizer, places_of_copies(optimizer, self.task))
            was_scheduled, weight_types = saved.pop("is_scheduled"), saved.pop("weight_types", [])
            for saved_group, group in zip(saved["param_groups"], optimizer.param_groups[:first_count], strict=False):
                take_changed_settings(saved_group, group, was_scheduled)
            parameters = parameters_of(optimizer)
            for position, parameter in enumerate(parameters):
                values = saved["state"].get(position, {})
                for key, value in values.items():
                    if isinstance(value, Tensor | StoredTensor):
                        values[key] = read_like(value, parameter)
            optimizer.load_state_dict(saved := read_whole(saved))
            for position, (parameter, kind) in enumerate(zip(parameters, weight_types, strict=False)):
                if kind == str(parameter.dtype):
                    undo_casts(optimizer.state.get(parameter, {}), saved["state"].get(position, {}), parameter.device)
        if "grad" in state:
            self._load_gradients(state["grad"])


def _rate_of(group: ParamGroup) -> float | None:
    return None if (rate := group.get("lr")) is None else float(rate)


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
    for optimizer in optimizers_with_modes(phases):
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
        for parameter in parameters_of(optimizer):
            other = owners.setdefault(id(parameter), optimizer)
            if other is not optimizer and (hasattr(other, "eval") or hasattr(optimizer, "eval")):
                raise UserError(
                    f"{names.get(id(parameter))} is in two optimizers, which cannot work if one of them puts other "
                    "weights in for evaluation, as the schedule-free ones do"
                )


def torch_optimizers(phases: Iterable[PhaseOptimizer]) -> list[Optimizer]:
    return list({id(optimizer): optimizer for phase in phases for optimizer in phase.optimizers}.values())


def optimizers_with_modes(phases: Iterable[PhaseOptimizer]) -> list[Any]:
    """Returns optimizers such as the schedule-free ones, which train at one point and evaluate at another."""
    return [found for found in torch_optimizers(phases) if hasattr(found, "train") and hasattr(found, "eval")]
