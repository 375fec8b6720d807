"""Builds a model that no process can hold, with the very weights that one process would give it.

All processes run the model's own constructor in step. Each keeps only its rows of a large parameter, and gets the
others back for as long as an operation uses it.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from safetensors import safe_open
from torch import Tensor, nn
from torch.nn.modules.module import register_module_parameter_registration_hook
from torch.nn.parameter import is_lazy
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from .processes import get_rank
from .rendezvous import wait_for_all
from .shards import Stored, rows_of

SMALL_MODEL, SMALL_PARAMETER = 64 << 20, 64 << 10  # bytes
READ_NO_VALUES = """shape ndim dtype device layout requires_grad requires_grad_ grad grad_fn is_leaf is_meta is_sparse
size dim numel element_size is_floating_point is_complex is_contiguous is_cpu nbytes untyped_storage __len__
__hash__""".split()  # noqa: SIM905
_weights = ContextVar("weights", default="whole")  # or in "parts", or "none"
_is_building = ContextVar("is_building", default=False)


@contextmanager
def building_model() -> Iterator[None]:
    """Only what is made in this block is paged. A model that prepares the data runs on one process alone."""
    token = _is_building.set(True)
    try:
        yield
    finally:
        _is_building.reset(token)


class MustBeInStep(BaseException):
    """Raised where paging would need the other processes. No `except Exception` in a constructor can catch it."""


class Pager(TorchFunctionMode):
    def __init__(self, shards: int, device: torch.device) -> None:
        super().__init__()
        self.shards, self.device = shards, device
        self.is_in_step = False
        self.in_use: dict[int, Tensor] = {}  # by the parameter's id
        self.away: dict[Any, tuple[Tensor, Tensor]] = {}  # by its emptied storage: the parameter, and our rows of it

    @contextmanager
    def watching(self, is_in_step: bool) -> Iterator[None]:
        self.is_in_step, token = is_in_step, _weights.set("parts")
        try:
            with register_module_parameter_registration_hook(self._adopt), self:
                yield
        finally:
            _weights.reset(token)

    def _adopt(self, module: nn.Module, name: str, parameter: Tensor) -> None:
        if not _is_building.get() or _weights.get() == "none" or not _has_storage(parameter) or not parameter.is_cpu:
            return
        if parameter.nbytes < SMALL_PARAMETER or parameter.untyped_storage() in self.away:  # as when it is tied
            return
        self.in_use[id(parameter)] = parameter
        if self.away or sum(each.nbytes for each in self.in_use.values()) > SMALL_MODEL:
            if not self.is_in_step:
                raise MustBeInStep
            self._send_away(but=[parameter.untyped_storage()])

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = function.__self__.__name__ if function.__name__ == "__get__" else function.__name__
        if self.away and name not in READ_NO_VALUES:
            storages = [each.untyped_storage() for each in tree_leaves((args, kwargs)) if _has_storage(each)]
            if needed := [storage for storage in dict.fromkeys(storages) if storage in self.away]:
                if not self.is_in_step:
                    raise MustBeInStep
                self._send_away(but=storages)
                for storage in needed:
                    self._bring_back(storage, whole=True)
        return function(*args, **(kwargs or {}))

    def _rows(self, parameter: Tensor, shard: int) -> Tensor:
        rows = rows_of(len(parameter), shard, self.shards)
        return parameter.data[rows.start : rows.stop]

    def _send_away(self, but: list[Any]) -> None:
        if not self.away:
            wait_for_all()
        for key, parameter in list(self.in_use.items()):
            storage = parameter.untyped_storage()
            is_alone_in_it = parameter.is_contiguous() and parameter.nbytes == storage.nbytes() and storage.resizable()
            if is_alone_in_it and storage not in but:
                self.away[storage] = self.in_use.pop(key), self._rows(parameter, get_rank() % self.shards).clone()
                storage.resize_(0)

    def _bring_back(self, storage: Any, whole: bool) -> None:
        parameter, own = self.away.pop(storage)
        storage.resize_(parameter.nbytes)  # pages that are never written take no memory
        self._rows(parameter, get_rank() % self.shards).copy_(own)
        self.in_use[id(parameter)] = parameter
        for shard in range(self.shards) if whole else ():
            rows = self._rows(parameter, shard)
            dist.broadcast(sent := rows.to(self.device), shard)
            rows.copy_(sent)

    def fill(self, parameters: Iterable[Tensor], whole: bool = False) -> None:
        """Gives parameters their memory, and at least this process's rows, which are all that FSDP takes."""
        for parameter in parameters:
            if parameter.is_meta:
                stored = getattr(parameter, "stored", None)
                filled = nn.Parameter(torch.empty_like(parameter, device="cpu"), parameter.requires_grad)
                torch.utils.swap_tensors(parameter, filled)
                rows = (
                    range(len(parameter)) if whole else rows_of(len(parameter), get_rank() % self.shards, self.shards)
                )
                parameter.data[rows.start : rows.stop] = stored.read(rows) if stored else 0
            elif _has_storage(parameter) and parameter.untyped_storage() in self.away:
                self._bring_back(parameter.untyped_storage(), whole)
        self.in_use.clear()

    def fill_the_rest(self) -> None:
        self.fill([parameter for parameter, _ in self.away.values()], whole=True)


def _has_storage(value: Any) -> bool:
    return type(value) in (Tensor, nn.Parameter) and value.layout == torch.strided


def weights_can_wait() -> bool:
    """Whether the model being built should come from `without_weights`, as it will be sharded or only measured."""
    return _is_building.get() and _weights.get() != "whole"


@contextmanager
def without_weights() -> Iterator[None]:
    """Parameters made in this block have shapes and no values. Buffers are made as ever."""

    def on_meta(module: nn.Module, name: str, parameter: Tensor) -> Any:
        is_done = parameter.is_meta or is_lazy(parameter)
        return None if is_done else nn.Parameter(torch.empty_like(parameter, device="meta"), parameter.requires_grad)

    token = _weights.set("none")
    try:
        with register_module_parameter_registration_hook(on_meta):
            yield
    finally:
        _weights.reset(token)


def load_later(model: nn.Module, find_files: Callable[[], Iterable[Path]], prefix: str = "") -> bool:
    """Each process will read its own rows of these safetensors files, whose keys may lack `prefix`.

    Returns False if they do not hold all of the model's parameters.
    """
    if _weights.get() == "none":  # no weights are wanted at all
        return True
    stored: dict[str, Stored] = {}
    for path in find_files():
        with safe_open(path, "pt") as file:
            stored |= {key: Stored(key, file.get_slice(key).get_shape(), [path]) for key in file.keys()}  # noqa: SIM118
    for name, tensor in model.state_dict(keep_vars=True).items():
        source = stored.get(name) or stored.get(name.removeprefix(prefix))
        if source and source.shape == tensor.shape and tensor.is_meta:
            tensor.stored = source
        elif source and source.shape == tensor.shape:
            tensor.copy_(source.read())
    return all(hasattr(parameter, "stored") for parameter in model.parameters())
