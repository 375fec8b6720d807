"""Frozen weights, which each launch loads anew. What is saved or put back leaves them out."""

import copy
import hashlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from ..distributed.fsdp import is_sharded, local_part, shard_count
from ..distributed.group import all_gather_object
from .modules import named_tensors, own_persistent_tensors, plain_name, put_back, sum_of_bits, unwrap

M = TypeVar("M", bound=nn.Module)


class _FrozenNames(frozenset[str]):
    def __deepcopy__(self, memo: dict[int, object]) -> "_FrozenNames":
        return _FrozenNames()  # a copy is not loaded anew in each launch, so it is an ordinary module


def freeze_pretrained(model: M) -> M:
    """Freezes the weights that the model has now, and leaves them out of checkpoints, the EMA and the final files.

    So `build_model` must load them every time, also when `is_restored`. What is added to the model later is saved.
    """
    for module in model.modules():  # by name, as `.to()` and FSDP replace tensors. The EMA reads this mark too
        vars(module)["frozen_pretrained"] = _FrozenNames(own_persistent_tensors(module))
    return model.requires_grad_(False).eval()


class _CopiedNames(_FrozenNames):
    source: nn.Module


def copy_frozen(module: M, with_weights: bool = True) -> M:
    """Returns a frozen copy, each of whose modules knows its source."""
    on_meta = {
        id(weight): nn.Parameter(torch.empty_like(weight, device="meta"), requires_grad=False)
        for weight in module.parameters()
        if not with_weights
    }
    twin = copy.deepcopy(module, on_meta)
    for source, copied in zip(module.modules(), twin.modules(), strict=True):
        vars(copied)["frozen_pretrained"] = names = _CopiedNames(own_persistent_tensors(copied))
        names.source = source
    return twin.requires_grad_(False).eval()


@torch.no_grad()
def refresh_frozen_copies(model: nn.Module) -> None:
    """Gives each frozen copy the weights that its source has now."""
    for module in model.modules():
        if isinstance(names := vars(module).get("frozen_pretrained"), _CopiedNames):
            ours, theirs = own_persistent_tensors(module), own_persistent_tensors(names.source)
            for name in names & theirs.keys():
                if not is_lazy(ours[name]):
                    ours[name].copy_(theirs[name])


def frozen_tensors(model: nn.Module, of_copies: bool | None = None) -> dict[str, Tensor]:
    """Returns the tensors of `freeze_pretrained` and `frozen_copy`, or of one of them, under each of their names."""
    found: dict[str, Tensor] = {}
    for path, module in model.named_modules(remove_duplicate=False):
        names = vars(module).get("frozen_pretrained")
        if names and of_copies in (None, isinstance(names, _CopiedNames)):
            own = own_persistent_tensors(module)
            found |= {f"{path}.{name}".lstrip("."): own[name] for name in sorted(names & own.keys())}
    return found


def frozen_count(model: nn.Module) -> int:
    return sum(tensor.numel() for tensor in set(frozen_tensors(model).values()) if isinstance(tensor, nn.Parameter))


def frozen_checksum(model: nn.Module, of_copies: bool = False) -> str | None:
    """Returns a checksum of the frozen weights that is the same on any device and layout. Collective under FSDP."""
    if not (tensors := list(frozen_tensors(model, of_copies).values())):
        return None
    sums = torch.stack([sum_of_bits(tensor) for tensor in tensors]).tolist()
    if any(map(is_sharded, tensors)):
        by_tensor = zip(tensors, *all_gather_object(sums), strict=True)
        sums = [sum(by_rank[: shard_count(tensor)]) for tensor, *by_rank in by_tensor]
    return hashlib.sha256(str([total % 2**64 for total in sums]).encode()).hexdigest()[:16]


def saved_tensors(model: nn.Module) -> list[tuple[str, Tensor]]:
    """Returns the tensors that checkpoints hold: not frozen pretrained ones, or buffers that are not persistent."""
    saved = {id(tensor) for module in model.modules() for tensor in own_persistent_tensors(module).values()}
    saved -= set(map(id, frozen_tensors(model).values()))
    return [(name, tensor) for name, tensor in named_tensors(model).items() if id(tensor) in saved]


def plain_state(model: nn.Module) -> dict[str, Any]:
    """Returns the `state_dict`, without wrappers' prefixes and without frozen pretrained weights."""
    model = unwrap(model)
    frozen = frozen_tensors(model)
    return {plain_name(key): value for key, value in model.state_dict().items() if key not in frozen}


@contextmanager
def preserving(model: nn.Module, tensors: Iterable[tuple[str, Tensor]]) -> Iterator[None]:
    """Gives these tensors of the model their exact bits back after the block. The copy waits in host memory."""
    frozen = frozen_tensors(model)
    changing = [(name, tensor) for name, tensor in tensors if not is_lazy(tensor) and name not in frozen]
    copies = {name: local_part(tensor.detach()).to("cpu", copy=True) for name, tensor in changing}
    try:
        yield
    finally:
        put_back(model, copies)
