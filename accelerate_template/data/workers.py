"""Makes batches in loader processes, forked or spawned, or in this one if there are none."""

import atexit
import io
import multiprocessing
import os
import pickle
import signal
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, TypeVar

import cloudpickle
import torch
from torch.utils.data import DataLoader, IterableDataset

from ..distributed.stopping import STOP_SIGNALS
from ..errors import UserError, cause_of

In = TypeVar("In")
Out = TypeVar("Out")


class Workers:
    def __init__(self, count: int, spawns: bool) -> None:
        self.count, self.spawns = count, spawns
        self._persistent: DataLoader | None = None

    def map(self, fetch: Callable[[In], Out], items: Iterable[In], pin: bool, persist: bool = False) -> Iterator[Out]:
        """Gives `fetch(item)` for each item. With `persist`, later calls repeat these items in the same workers."""
        if not self.count:
            return map(fetch, items)
        if not persist:
            return self._start(self._loader(_Mapped(fetch), pin, sampler=items))
        if self._persistent is None:
            self._persistent = self._loader(_Mapped(fetch), pin, sampler=list(items), persistent_workers=True)
            atexit.register(self.close)  # multiprocessing would end them by SIGTERM, which they block
        return self._start(self._persistent)

    def interleave(self, generate: Callable[[], Iterator[Out]], pin: bool) -> Iterator[Out]:
        """Runs the generator in each worker, and takes from them in turn."""
        return self._start(self._loader(_Generated(generate), pin)) if self.count else generate()

    def close(self) -> None:
        """Ends the workers that persist."""
        self._persistent = None
        atexit.unregister(self.close)

    def _loader(self, dataset: Any, pin: bool, **options: Any) -> DataLoader:
        context = multiprocessing.get_context("spawn" if self.spawns else "fork")
        context.Lock()  # starts multiprocessing's helper now, as its start would undo the mask below
        options |= {"num_workers": self.count, "multiprocessing_context": context, "worker_init_fn": _end_with_parent}
        return DataLoader(dataset, batch_size=None, collate_fn=_unchanged, pin_memory=pin, **options)

    def _start(self, loader: DataLoader) -> Iterator[Any]:
        with shielding_workers():
            batches = iter(loader)
        for batch in batches:
            if isinstance(batch, UserError):
                raise batch
            yield batch


@contextmanager
def shielding_workers() -> Iterator[None]:
    """Launchers signal the workers too, and a dead worker would crash us before we save. They inherit this mask."""
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def packed(value: object) -> Any:
    """Makes one message of many examples. torch would give each of their tensors a piece of shared memory."""
    _TensorsInPlace(pickled := io.BytesIO(), protocol=4).dump(value)
    is_small = pickled.tell() < 1 << 16
    return pickled.getvalue() if is_small else torch.frombuffer(pickled.getbuffer(), dtype=torch.uint8)


def unpacked(message: Any) -> Any:
    """Undoes `packed`, for a message from our own worker. Anything else stays as it is."""
    if isinstance(message, torch.Tensor):
        return pickle.loads(message.numpy().data)
    return pickle.loads(message) if isinstance(message, bytes) else message


class _TensorsInPlace(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        if type(value) is torch.Tensor:
            with suppress(TypeError, RuntimeError):  # numpy has no such array
                return torch.from_numpy, (value.numpy(),)
        return NotImplemented


class _Work:
    """A function for a worker, which hands a `UserError` back as a value: raised there, it would get a traceback."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self.function = function

    def __getstate__(self) -> bytes:
        try:
            _Pickler(pickled := io.BytesIO()).dump(self.function)
        except (TypeError, pickle.PicklingError) as error:
            problem = f"spawned workers need a copy of the dataset: {cause_of(error)}"
            raise UserError(f"{problem}. Set data.workers=0") from None
        return pickled.getvalue()

    def __setstate__(self, pickled: bytes) -> None:
        self.function = pickle.loads(pickled)  # from our own parent


class _Mapped(_Work):
    def __getitem__(self, item: object) -> Any:
        try:
            return self.function(item)
        except UserError as error:
            return error


class _Generated(_Work, IterableDataset):
    def __iter__(self) -> Iterator[Any]:
        try:
            yield from self.function()
        except UserError as error:
            yield error


class _Pickler(cloudpickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        """A task comes along with its `collate`, but without its modules and optimizers."""
        if isinstance(value, torch.optim.Optimizer):
            return object, ()
        if isinstance(value, torch.nn.Module) and hasattr(value, "run_info"):
            own = {name: item for name, item in vars(value).items() if not name.startswith("__")}  # those are FSDP's
            own.pop("evaluate", None)
            return object.__new__, (type(value),), own | vars(torch.nn.Module())
        return super().reducer_override(value)


def _unchanged(batch: Out) -> Out:
    return batch


def _end_with_parent(_worker: int) -> None:
    """torch's own watch misses a parent that was killed while the worker started."""

    def watch() -> None:
        multiprocessing.parent_process().join()  # type: ignore[union-attr]
        os._exit(0)

    threading.Thread(target=watch, daemon=True).start()
