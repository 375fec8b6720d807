"""Builds a model and puts it on its devices, so that under FSDP no rank ever holds a large one whole.

The usual way is to build on the meta device and initialise the shards. That gives other weights on each number of
ranks, loses buffers such as rotary tables, and needs the model's author to have planned for it. So here all ranks run
the model's own constructor in step, and page its parameters: each rank keeps only its rows of a large one, and gets the
other rows back for as long as an operation uses it. The weights are then the very ones that one process would draw.
"""

import ctypes
import io
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, redirect_stdout
from contextvars import ContextVar
from pathlib import Path
from typing import TYPE_CHECKING, Any, Generic, Literal, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, UntypedStorage, nn
from torch.nn.modules.module import register_module_parameter_registration_hook
from torch.nn.parameter import is_lazy
from torch.overrides import TorchFunctionMode

from ..config.schema import Distributed
from ..console import note
from ..distributed.accelerator import read_layout
from ..distributed.devices import DTYPES
from ..distributed.fsdp import make_mesh, shard, shard_rows
from ..distributed.group import broadcast_tensors
from ..distributed.rendezvous import barrier, main_process_first
from ..ranks import get_rank, get_world_size
from .frozen import copy_frozen
from .modes import begin_training
from .modules import named_tensors, tensors_in
from .recompute import checkpoint_activations
from .tensor_files import StoredTensor, tensors_of_file

if TYPE_CHECKING:
    from accelerate import Accelerator

T = TypeVar("T")
M = TypeVar("M", bound=nn.Module)
SMALL_MODEL, SMALL_PARAMETER = 64 << 20, 64 << 10  # bytes; these are not paged
READ_NO_VALUES = """shape ndim dtype device layout requires_grad requires_grad_ grad grad_fn is_leaf is_meta is_sparse
size dim numel element_size is_floating_point is_complex is_contiguous is_cpu nbytes untyped_storage __len__
__hash__""".split()  # noqa: SIM905
M_MMAP_THRESHOLD = -3  # of glibc's mallopt
_weights: ContextVar[Literal["whole", "paged", "none"]] = ContextVar("weights", default="whole")
_is_building = ContextVar("is_building", default=False)


class Placement(Generic[M]):
    """A task on its way to its devices. Rank 0 builds it first, so that data is prepared once. All is collective."""

    def __init__(self, build: Callable[[], M], accelerator: "Accelerator", settings: Distributed) -> None:
        self.layout, self.device = read_layout(settings), accelerator.device
        self.half = DTYPES.get(accelerator.mixed_precision)
        self.pager = Pager(get_world_size() // self.layout.replicas, self.device)
        if not (self.layout.fsdp and self.layout.starts_sharded):
            self.task = main_process_first(build)
        elif built := main_process_first(lambda: self._try_alone(build)):
            self.task = built[0]
        else:  # it is large, so all begin again, together
            self.pager.resident.clear()
            _return_freed_memory()
            with redirect_stdout(io.StringIO()), self.pager.watching(is_in_step=True):
                self.task = build()
        self.is_whole = not (self.pager.paged_out or any(weight.is_meta for weight in self.task.parameters()))
        if not self.is_whole:
            _return_freed_memory()

    @property
    def fits_one_device(self) -> bool:
        """Under FSDP a large task goes there a unit at a time, unless a lazy module needs a pass first."""
        weights = list(self.task.parameters())
        if not (self.is_whole and self.layout.fsdp) or any(map(is_lazy, weights)):
            return self.is_whole
        return sum(weight.nbytes for weight in weights) <= SMALL_MODEL

    def main_process_first(self, work: Callable[[], T]) -> T:
        """Runs work that comes before `place` and seldom needs the weights, such as opening the data."""
        if not self.is_whole:
            if results := main_process_first(lambda: self._try_alone(work)):
                return results[0]
            note("the task uses its weights to open its data, so each process holds them whole until then")
            self.pager.fill(self.task.parameters(), whole=True)
            self.pager.fill_the_rest()
            self.is_whole = True
        return main_process_first(work)

    def place(self, with_weights: Callable[[], None]) -> None:
        """Moves or shards the task. `with_weights` runs before sharding if it can, to give lazy modules a shape."""
        task, layout = self.task, self.layout
        fits_one_device = self.fits_one_device
        if fits_one_device:
            begin_training(task.to(self.device))
            with_weights()
            barrier()
        if layout.activation_checkpointing:
            checkpoint_activations(task)
        if layout.fsdp:
            shard(task, make_mesh(self.device, layout), layout, self.half, self.pager.fill)
        else:
            for tensor in named_tensors(task).values():
                broadcast_tensors([tensor])
        if not fits_one_device:
            self.pager.fill_the_rest()  # such as a model that the task keeps outside its modules
            begin_training(task)
            with_weights()

    def _try_alone(self, work: Callable[[], T]) -> list[T]:
        """Returns the result in a list, or an empty list if the work needs the other ranks."""
        try:
            with self.pager.watching(is_in_step=False):
                return [work()]
        except NeedsOtherRanks:
            return []


def _return_freed_memory() -> None:
    """glibc would keep freed blocks of up to 32 MB, and so much of what passes through a process."""
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        mallopt(M_MMAP_THRESHOLD, 1 << 20)


class NeedsOtherRanks(BaseException):
    """Raised where paging would need a collective. No `except Exception` in a constructor can catch it."""


class Pager(TorchFunctionMode):
    """Sees every torch call, and pages in the parameters that the call reads."""

    def __init__(self, shards: int, device: torch.device) -> None:
        super().__init__()
        self.shards, self.own_shard, self.device = shards, get_rank() % shards, device
        self.is_in_step = False  # all ranks are making the same calls now
        self.resident: dict[int, Tensor] = {}  # by the parameter's id
        self.paged_out: dict[UntypedStorage, tuple[Tensor, Tensor]] = {}  # the parameter, and our rows of it

    @contextmanager
    def watching(self, is_in_step: bool) -> Iterator[None]:
        self.is_in_step = is_in_step
        with _setting(_weights, "paged"), register_module_parameter_registration_hook(self._on_new_parameter), self:
            yield

    def fill(self, parameters: Iterable[Tensor], whole: bool = False) -> None:
        """Gives parameters their memory, and at least this rank's rows, which are all that FSDP takes."""
        for parameter in parameters:
            if parameter.is_meta:
                stored = getattr(parameter, "stored", None)
                filled = nn.Parameter(torch.empty_like(parameter, device="cpu"), parameter.requires_grad)
                torch.utils.swap_tensors(parameter, filled)
                rows = range(len(parameter)) if whole else shard_rows(len(parameter), self.own_shard, self.shards)
                parameter.data[rows.start : rows.stop] = stored.read(rows) if stored else 0
            elif _has_storage(parameter) and parameter.untyped_storage() in self.paged_out:
                self._page_in(parameter.untyped_storage(), whole)
        self.resident.clear()

    def fill_the_rest(self) -> None:
        self.fill([parameter for parameter, _ in self.paged_out.values()], whole=True)

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = function.__self__.__name__ if function.__name__ == "__get__" else function.__name__
        if self.paged_out and name not in READ_NO_VALUES:
            storages = [tensor.untyped_storage() for tensor in tensors_in((args, kwargs)) if _has_storage(tensor)]
            if needed := [storage for storage in dict.fromkeys(storages) if storage in self.paged_out]:
                self._page_out_all(but=storages)
                for storage in needed:
                    self._page_in(storage, whole=True)
        return function(*args, **(kwargs or {}))

    def _on_new_parameter(self, module: nn.Module, name: str, parameter: Tensor) -> None:
        if not _is_building.get() or _weights.get() == "none" or not _has_storage(parameter) or not parameter.is_cpu:
            return
        if parameter.nbytes < SMALL_PARAMETER or parameter.untyped_storage() in self.paged_out:  # as when it is tied
            return
        self.resident[id(parameter)] = parameter
        if self.paged_out or sum(weight.nbytes for weight in self.resident.values()) > SMALL_MODEL:
            self._page_out_all(but=[parameter.untyped_storage()])

    def _rows(self, parameter: Tensor, shard: int) -> Tensor:
        rows = shard_rows(len(parameter), shard, self.shards)
        return parameter.data[rows.start : rows.stop]

    def _page_out_all(self, but: list[UntypedStorage]) -> None:
        if not self.is_in_step:
            raise NeedsOtherRanks
        if not self.paged_out:
            barrier()
        for key, parameter in list(self.resident.items()):
            storage = parameter.untyped_storage()
            owns_storage = parameter.is_contiguous() and parameter.nbytes == storage.nbytes() and storage.resizable()
            if owns_storage and storage not in but:
                self.paged_out[storage] = self.resident.pop(key), self._rows(parameter, self.own_shard).clone()
                storage.resize_(0)

    def _page_in(self, storage: UntypedStorage, whole: bool) -> None:
        parameter, own_rows = self.paged_out.pop(storage)
        storage.resize_(parameter.nbytes)  # pages that are never written take no memory
        self._rows(parameter, self.own_shard).copy_(own_rows)
        self.resident[id(parameter)] = parameter
        for owner in range(self.shards) if whole else ():
            rows = self._rows(parameter, owner)
            dist.broadcast(sent := rows.to(self.device), owner)
            rows.copy_(sent)


def _has_storage(tensor: Tensor) -> bool:
    return type(tensor) in (Tensor, nn.Parameter) and tensor.layout == torch.strided


@contextmanager
def _setting(variable: ContextVar[Any], value: object) -> Iterator[None]:
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)


@contextmanager
def building_model() -> Iterator[None]:
    """Only what is made in this block is paged. A model that prepares the data runs on one rank alone."""
    with _setting(_is_building, True):
        yield


def weights_can_wait() -> bool:
    """Tells whether the model being built should come from `without_weights`, as it will be sharded or only sized."""
    return _is_building.get() and _weights.get() != "whole"


@contextmanager
def without_weights() -> Iterator[None]:
    """Parameters made in this block have shapes and no values. Buffers are made as ever."""

    def on_meta(module: nn.Module, name: str, parameter: Tensor) -> Any:
        if parameter.is_meta or is_lazy(parameter):
            return None
        return nn.Parameter(torch.empty_like(parameter, device="meta"), parameter.requires_grad)

    with _setting(_weights, "none"), register_module_parameter_registration_hook(on_meta):
        yield


def frozen_copy(module: M) -> M:
    """Returns a reference model for `build_model`, with the weights that `module` has when training starts.

    The run stores it once. It is not in the checkpoints, the EMA or the final weights.
    """
    is_large = sum(weight.nbytes for weight in module.parameters() if not is_lazy(weight)) > SMALL_MODEL
    return copy_frozen(module, with_weights=not (is_large and weights_can_wait()))


def load_later(model: nn.Module, find_files: Callable[[], Iterable[Path]], prefix: str = "") -> bool:
    """Has each rank read its own rows of these safetensors files when it shards. Their keys may lack `prefix`.

    Returns False unless they hold the model's parameters as they are: all of them, and no scales beside them.
    """
    if _weights.get() == "none":  # no weights are wanted at all
        return True
    stored: dict[str, StoredTensor] = {}
    for path in find_files():
        stored |= tensors_of_file(path)
    layers = {name.rpartition(".")[0].removeprefix(prefix) for name, _ in model.named_parameters()}
    left_over = {key.removeprefix(prefix) for key in stored} - {key.removeprefix(prefix) for key in model.state_dict()}
    if any(key.rpartition(".")[0] in layers for key in left_over):
        return False
    for name, tensor in model.state_dict(keep_vars=True).items():
        source = stored.get(name) or stored.get(name.removeprefix(prefix))
        if source and source.shape == tensor.shape and tensor.is_meta:
            tensor.stored = source
        elif source and source.shape == tensor.shape:
            tensor.copy_(source.read())
    return all(hasattr(parameter, "stored") for parameter in model.parameters())
