"""Pretrained weights that a task loads anew in each launch, so that no file of the run has to hold them."""

import hashlib
import weakref
from typing import TypeVar

import torch
from torch import Tensor, nn

from .processes import from_each_process
from .shards import is_sharded, local_part, shards_of

M = TypeVar("M", bound=nn.Module)
INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
# By module, as `.to()` and FSDP replace tensors; and outside it, so that a deep copy is an ordinary module.
_declared: weakref.WeakKeyDictionary[nn.Module, set[str]] = weakref.WeakKeyDictionary()


def freeze_pretrained(model: M) -> M:
    """Freezes the weights that the model has now, and leaves them out of checkpoints, the EMA and the final files.

    So `build_model` must load them every time, also when `is_restored`. What is added to the model later is saved.
    """
    for module in model.modules():
        _declared[module] = {*module._parameters, *module._buffers} - module._non_persistent_buffers_set
    return model.requires_grad_(False).eval()


def frozen_tensors(model: nn.Module) -> dict[str, Tensor]:
    """Under each of their names."""
    found = {}
    for path, module in model.named_modules(remove_duplicate=False) if _declared else ():
        for name in sorted(_declared.get(module, ())):
            if (tensor := module._parameters.get(name, module._buffers.get(name))) is not None:
                found[f"{path}.{name}".lstrip(".")] = tensor
    return found


def frozen_count(model: nn.Module) -> int:
    return sum(each.numel() for each in set(frozen_tensors(model).values()) if isinstance(each, nn.Parameter))


def frozen_checksum(model: nn.Module) -> str | None:
    """Of the sum of each tensor's bits, which is the same on any device and layout. If sharded, all must call this."""
    if not (tensors := list(frozen_tensors(model).values())):
        return None
    parts = [local_part(each.detach()).reshape(-1) for each in tensors]
    sums = torch.stack([part.view(INTEGERS[part.element_size()]).sum() for part in parts]).tolist()
    if any(map(is_sharded, tensors)):
        by_tensor = zip(tensors, *from_each_process(sums), strict=True)
        sums = [sum(own[: shards_of(tensor)]) for tensor, *own in by_tensor]
    return hashlib.sha256(str([each % 2**64 for each in sums]).encode()).hexdigest()[:16]
