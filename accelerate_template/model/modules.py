"""What the library does with any nn.Module: lists its tensors, sees if they change, and puts them back.

Most of the library's uses of torch's private names are here, each behind one function.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from typing import Any, Literal, TypeVar

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torch.utils import _pytree

from ..distributed.fsdp import local_part

T = TypeVar("T")
INTEGER_OF_SIZE = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64, 16: torch.int64}
CHECKSUM_CHUNK = 1 << 22  # numbers; a sum copies them as int64


def tensors_in(value: object) -> list[Tensor]:
    """Returns the tensors in nested lists, tuples and dicts."""
    return [leaf for leaf in _pytree.tree_leaves(value) if isinstance(leaf, Tensor)]


def map_leaves(kind: type[T], function: Callable[[T], object], value: Any) -> Any:
    """Applies the function to each object of that kind in nested lists, tuples and dicts."""
    return _pytree.tree_map_only(kind, function, value)


def is_batch_norm(module: nn.Module) -> bool:
    return isinstance(module, nn.modules.batchnorm._BatchNorm)


def is_dropout(module: nn.Module) -> bool:
    return isinstance(module, nn.modules.dropout._DropoutNd) and module.p > 0


def unwrap(model: nn.Module) -> nn.Module:
    """Returns the module inside the wrappers of DDP and torch.compile."""
    if isinstance(model, nn.parallel.DistributedDataParallel | nn.DataParallel):
        return unwrap(model.module)
    inner = dict(model.named_children()).get("_orig_mod")
    return model if inner is None else unwrap(inner)


def plain_name(name: str) -> str:
    return name.replace("_orig_mod.", "")


def get_param_count(model: nn.Module, trainable_only: bool = False) -> int:
    """Returns the number of weights. A tied one counts once."""
    return sum(parameter.numel() for parameter in model.parameters() if parameter.requires_grad or not trainable_only)


def named_tensors(model: nn.Module) -> dict[str, Tensor]:
    """Returns the parameters and buffers. A tied one is there once."""
    return dict([*model.named_parameters(), *model.named_buffers()])


def list_tensors(model: nn.Module, kind: Literal["parameters", "buffers"]) -> list[Tensor]:
    """Is `parameters()` or `buffers()` with repeats, and ten times as quick, so that each step can look anew."""
    modules, tensors, attribute = [model], [], f"_{kind}"
    for module in modules:
        if module is not None:
            own = vars(module)
            if own["_modules"]:
                modules += own["_modules"].values()
            if own[attribute]:
                tensors += own[attribute].values()
    return [tensor for tensor in tensors if tensor is not None]


def edit_count(tensors: Iterable[Tensor]) -> int:
    """Returns a number that grows whenever one of the tensors is changed in place."""
    return sum([tensor._version for tensor in tensors])


def own_persistent_tensors(module: nn.Module) -> dict[str, Tensor]:
    own = {**module._parameters, **module._buffers}
    passing = module._non_persistent_buffers_set
    return {name: tensor for name, tensor in own.items() if tensor is not None and name not in passing}


def sum_of_bits(tensor: Tensor) -> Tensor:
    """Of this rank's part."""
    bits = local_part(tensor.detach()).to_dense().reshape(-1).view(INTEGER_OF_SIZE[tensor.element_size()])
    return torch.stack([chunk.sum() for chunk in bits.split(CHECKSUM_CHUNK)]).sum()


def resize_buffer(model: nn.Module, name: str, value: Tensor) -> None:
    """Replaces a buffer that cannot take the value, because it has another shape or is None."""
    with suppress(AttributeError):  # it is no buffer
        buffer: Tensor | None = model.get_buffer(name)
        if buffer is None or (not is_lazy(buffer) and buffer.shape != value.shape):
            owner, _, attribute = name.rpartition(".")
            device = next(iter(named_tensors(model).values()), value).device
            setattr(model.get_submodule(owner), attribute, value.to(device, copy=True))


@torch.no_grad()
def put_back(model: nn.Module, values: dict[str, Tensor]) -> None:
    """Gives parameters and buffers values that were taken from this rank's parts of them."""
    tensors = named_tensors(model)
    for name, value in values.items():
        if name in tensors and local_part(tensors[name]).shape == value.shape:
            local_part(tensors[name]).copy_(value)
        else:
            resize_buffer(model, name, value)


def modules_with_extra_state(task: nn.Module) -> Iterator[nn.Module]:
    return (module for module in task.modules() if type(module).set_extra_state is not nn.Module.set_extra_state)
