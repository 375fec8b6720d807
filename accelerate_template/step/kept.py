"""For checkpoints: what a task keeps and changes that its `state_dict` lacks."""

from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from itertools import chain, islice
from typing import Any

import torch
from torch import Tensor, nn

from ..data.datasets import has_state, is_hub_stream
from ..errors import UserError
from ..model.frozen import frozen_checksum, frozen_tensors, plain_state
from ..model.modules import plain_name, sum_of_bits, tensors_in
from ..model.serialize import pack
from ..model.tensor_files import read_whole
from ..model.weights import load_weights, require_no_misfits
from ..task import Task, overrides
from .optimizers import PhaseOptimizer, torch_optimizers

FIRST_ITEMS = 100  # if none of these has a state, a container is taken for data, and not searched


class Kept:
    """Its other objects with a state, the plain tensors in its optimizers, and frozen copies that it has changed.

    `saved_elsewhere` are objects that a checkpoint holds already.
    """

    reads_lazily = True

    def __init__(self, task: Task, phases: Sequence[PhaseOptimizer], saved_elsewhere: Iterable[object] = ()) -> None:
        self.task, self.optimizers = task, torch_optimizers(phases)
        self.saved_elsewhere = [*saved_elsewhere, *self.optimizers]
        self.may_lack = task.config.run.allow_changes
        # A module may be large and never change, as a teacher does, and then it is not saved.
        self.first_copies = frozen_checksum(task, of_copies=True)
        self.first_bits = {name: _bits(item) for name, item in self.objects().items() if isinstance(item, nn.Module)}

    def objects(self) -> dict[str, Any]:
        known = set(map(id, [*self.saved_elsewhere, *self.task.modules(), self.task.run_link]))
        found = {name: item for name, item in attributes_of(self.task).items() if id(item) not in known}
        return {name: item for name, item in found.items() if not is_hub_stream(item)}

    def _plain_tensors(self) -> list[Tensor]:
        own = set(map(id, self.task.parameters()))
        groups = [group for optimizer in self.optimizers for group in optimizer.param_groups]
        return [tensor for group in groups for tensor in group["params"] if id(tensor) not in own]

    def state_dict(self) -> dict[str, Any]:
        """Collective under FSDP."""
        objects: dict[str, Any] = {}
        for name, item in self.objects().items():
            if not isinstance(item, nn.Module):
                objects |= self._if_saveable(name, item.state_dict())
            elif _bits(item) != self._first_bits(name, item):
                objects[name] = plain_state(item)
        has_changed = frozen_checksum(self.task, of_copies=True) != self.first_copies
        copies = frozen_tensors(self.task, of_copies=True) if has_changed else {}
        return {
            "objects": objects,
            "tensors": self._plain_tensors(),
            "copies": {plain_name(name): tensor for name, tensor in copies.items()},
        }

    def _first_bits(self, name: str, module: nn.Module) -> list[int] | None:
        """One that appears later and in eval mode, as a judge that is loaded at its first use, is taken as it is."""
        return self.first_bits.get(name) if module.training else self.first_bits.setdefault(name, _bits(module))

    def _if_saveable(self, name: str, state: Any) -> dict[str, Any]:
        try:
            pack({f"self.{name.partition('-')[0]}": state})
        except UserError:
            if overrides(self.task, "get_extra_state"):  # by which the task can keep it in another form
                return {}
            raise
        return {name: state}

    @torch.no_grad()
    def load_state_dict(self, state: dict[str, Any]) -> None:
        for attribute in {name.partition("-")[0] for name in state["objects"]}:
            if isinstance(getattr(type(self.task), attribute, None), cached_property):
                getattr(self.task, attribute)
        objects = self.objects()
        for name, saved in read_whole(state["objects"]).items():
            if isinstance(objects.get(name), nn.Module):
                load_weights(objects[name], saved)
            elif name in objects:
                objects[name].load_state_dict(saved)
            elif not (self.may_lack or overrides(self.task, "get_extra_state")):
                raise UserError(
                    f"the checkpoint has the state of self.{name.partition('-')[0]}, which the task has not made yet. "
                    "Make it in build_model or optimizers. To go on without it, add run.allow_changes=true"
                )
        for tensor, saved in zip(self._plain_tensors(), read_whole(state["tensors"]), strict=False):
            tensor.copy_(saved)
        if state["copies"] and self.first_copies:
            require_no_misfits([*state["copies"].keys() & load_weights(self.task, state["copies"], strict=False)])
        elif state["copies"] and not self.may_lack:
            raise UserError("the checkpoint has a frozen_copy that the task has not made yet. Make it in build_model")


def attributes_of(task: nn.Module) -> dict[str, Any]:
    """Returns the attributes that have `state_dict` and `load_state_dict`, up to two containers deep."""
    return {
        f"{name}-{number}": item
        for name, value in vars(task).items()
        if any(has_state(type(item)) for item in _items_in(value, FIRST_ITEMS))
        for number, item in enumerate(_items_in(value))
        if has_state(type(item))
    }


def _items_in(value: object, most: int | None = None) -> Iterator[object]:
    def inside(value: object) -> Iterator[object]:
        if isinstance(value, dict):
            return islice(value.values(), most)
        return islice(value if isinstance(value, list | tuple) else [value], most)

    return chain.from_iterable(map(inside, inside(value)))


def _bits(module: nn.Module) -> list[int]:
    return [int(sum_of_bits(tensor)) for tensor in tensors_in(plain_state(module))]
