"""What the library does with any nn.Module: lists its tensors, switches its mode, and puts its weights back.

Most of the library's uses of torch's private names are here, each behind one function.
"""

import copy
import hashlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, Literal, TypeVar

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torch.utils import _pytree

from ..distributed.fsdp import is_sharded, local_part, reshard, shard_count
from ..distributed.group import all_gather_object

M = TypeVar("M", bound=nn.Module)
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
    modules, attribute = [model], f"_{kind}"
    for module in modules:
        if module._modules:
            modules += [child for child in module._modules.values() if child is not None]
    return [tensor for module in modules for tensor in vars(module)[attribute].values() if tensor is not None]


def edit_count(tensors: Iterable[Tensor]) -> int:
    """Returns a number that grows whenever one of the tensors is changed in place."""
    return sum(tensor._version for tensor in tensors)


def _own_persistent_tensors(module: nn.Module) -> dict[str, Tensor]:
    own = {**module._parameters, **module._buffers}
    passing = module._non_persistent_buffers_set
    return {name: tensor for name, tensor in own.items() if tensor is not None and name not in passing}


def saved_tensors(model: nn.Module) -> list[tuple[str, Tensor]]:
    """Returns the tensors that checkpoints hold: not frozen pretrained ones, or buffers that are not persistent."""
    saved = {id(tensor) for module in model.modules() for tensor in _own_persistent_tensors(module).values()}
    saved -= set(map(id, frozen_tensors(model).values()))
    return [(name, tensor) for name, tensor in named_tensors(model).items() if id(tensor) in saved]


def plain_state(model: nn.Module) -> dict[str, Any]:
    """Returns the `state_dict`, without wrappers' prefixes and without frozen pretrained weights."""
    model = unwrap(model)
    frozen = frozen_tensors(model)
    return {plain_name(key): value for key, value in model.state_dict().items() if key not in frozen}


class _FrozenNames(frozenset[str]):
    def __deepcopy__(self, memo: dict[int, object]) -> "_FrozenNames":
        return _FrozenNames()  # a copy is not loaded anew in each launch, so it is an ordinary module


def freeze_pretrained(model: M) -> M:
    """Freezes the weights that the model has now, and leaves them out of checkpoints, the EMA and the final files.

    So `build_model` must load them every time, also when `is_restored`. What is added to the model later is saved.
    """
    for module in model.modules():  # by name, as `.to()` and FSDP replace tensors. The EMA reads this mark too
        vars(module)["frozen_pretrained"] = _FrozenNames(_own_persistent_tensors(module))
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
        vars(copied)["frozen_pretrained"] = names = _CopiedNames(_own_persistent_tensors(copied))
        names.source = source
    return twin.requires_grad_(False).eval()


@torch.no_grad()
def refresh_frozen_copies(model: nn.Module) -> None:
    """Gives each frozen copy the weights that its source has now."""
    for module in model.modules():
        if isinstance(names := vars(module).get("frozen_pretrained"), _CopiedNames):
            ours, theirs = _own_persistent_tensors(module), _own_persistent_tensors(names.source)
            for name in names & theirs.keys():
                if not is_lazy(ours[name]):
                    ours[name].copy_(theirs[name])


def frozen_tensors(model: nn.Module, of_copies: bool | None = None) -> dict[str, Tensor]:
    """Returns the tensors of `freeze_pretrained` and `frozen_copy`, or of one of them, under each of their names."""
    found: dict[str, Tensor] = {}
    for path, module in model.named_modules(remove_duplicate=False):
        names = vars(module).get("frozen_pretrained")
        if names and of_copies in (None, isinstance(names, _CopiedNames)):
            own = _own_persistent_tensors(module)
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


def begin_training(task: nn.Module) -> None:
    """Lets an overridden `train()` act, as a plain loop's first call would. What is in eval mode stays so."""
    modes = [(module, module.training) for module in task.modules()]
    for module, was_training in modes:
        if was_training and module.training and _has_own_train(module):
            module.train()
    _set_modes([(module, was_training and module.training) for module, was_training in modes])


@contextmanager
def eval_mode(task: nn.Module) -> Iterator[None]:
    """Puts the task in eval mode, and afterwards gives each module its own mode back."""
    modes = [(module, module.training) for module in task.modules()]
    # An overridden `train()` may merge weights and part them again, which rounds.
    is_overridden = any(_has_own_train(module) for module, _ in modes)
    with preserving(task, task.named_parameters() if is_overridden else ()):
        task.eval()
        try:
            yield
        finally:
            reshard(task)
            _set_modes(modes)


def _set_modes(modes: list[tuple[nn.Module, bool]]) -> None:
    for module, mode in modes:  # parents come first
        if module.training != mode and _has_own_train(module):
            module.train(mode)
        elif module.training != mode:  # all that torch's `train` does, but for switching the children there and back
            module.training = mode


def _has_own_train(module: nn.Module) -> bool:
    return type(module).train is not nn.Module.train or "train" in vars(module)


class Switches:
    """For checkpoints: what a task has frozen, unfrozen or put in another mode since it was built."""

    def __init__(self, task: nn.Module) -> None:
        self.task = task
        self.as_built = self._flags()

    def _flags(self) -> dict[str, dict[str, bool]]:
        return {
            "requires_grad": {plain_name(name): weight.requires_grad for name, weight in self.task.named_parameters()},
            "training": {name: module.training for name, module in self.task.named_modules()},
        }

    def state_dict(self) -> dict[str, dict[str, bool]]:
        return {
            kind: {name: flag for name, flag in flags.items() if flag != self.as_built[kind].get(name)}
            for kind, flags in self._flags().items()
        }

    def load_state_dict(self, state: dict[str, dict[str, bool]]) -> None:
        modes = self.as_built["training"] | state["training"]
        _set_modes([(module, modes.get(name, module.training)) for name, module in self.task.named_modules()])
        trainable = self.as_built["requires_grad"] | state["requires_grad"]
        for name, parameter in self.task.named_parameters():
            parameter.requires_grad_(trainable.get(plain_name(name), parameter.requires_grad))


def modules_with_extra_state(task: nn.Module) -> Iterator[nn.Module]:
    return (module for module in task.modules() if type(module).set_extra_state is not nn.Module.set_extra_state)
