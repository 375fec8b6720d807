"""Makes batches in loader processes, forked or spawned, or in this one if there are none."""

import atexit
import io
import multiprocessing
import os
import pickle
import signal
import threading
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import cloudpickle
import torch
from torch.utils.data import DataLoader, IterableDataset

from ..utils import UserError
from ..utils.errors import cause_of
from ..utils.stopping import STOP_SIGNALS

_staying: dict[object, DataLoader] = {}
end_workers = atexit.register(_staying.clear)  # those that stay alive between evaluations


class Workers:
    def __init__(self, count: int, spawns: bool) -> None:
        self.count, self.spawns = count, spawns

    def fetch(self, fetcher: Any, draws: Iterable[Any], pinned: bool, stay: bool = False) -> Iterator[Any]:
        """`fetcher[draw]` for each draw. With `stay`, later calls repeat these draws in the same workers."""
        if not (self.count or pinned):
            return map(fetcher.__getitem__, draws)
        if not (stay and self.count):
            return self._start(self._loader(_Indexed(fetcher), pinned, sampler=draws))
        if self not in _staying:
            _staying[self] = self._loader(_Indexed(fetcher), pinned, sampler=list(draws), persistent_workers=True)
        return self._start(_staying[self])

    def run(self, generate: Callable[[], Iterator[Any]], pinned: bool) -> Iterator[Any]:
        """Takes from each worker's own generator in turn."""
        return self._start(self._loader(_Generated(generate), pinned)) if self.count or pinned else generate()

    def _loader(self, dataset: Any, pinned: bool, **options: Any) -> DataLoader:
        if self.count:
            options["multiprocessing_context"] = multiprocessing.get_context("spawn" if self.spawns else "fork")
            options["multiprocessing_context"].Lock()  # starts a helper now, which would undo the mask below
        options |= {"num_workers": self.count, "worker_init_fn": _end_with_parent, "pin_memory": pinned}
        return DataLoader(dataset, batch_size=None, collate_fn=_as_it_is, **options)

    def _start(self, loader: DataLoader) -> Iterator[Any]:
        # Launchers signal the workers too, and a dead worker would crash us before we save. They inherit this mask.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
        try:
            batches = iter(loader)
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        for batch in batches:
            if isinstance(batch, UserError):
                raise batch
            yield batch


class _Sent:
    """Work for a worker, which hands a `UserError` back as a value: raised there, it would get a traceback."""

    def __init__(self, work: Any) -> None:
        self.work = work

    def __getstate__(self) -> bytes:
        try:
            _Pickler(pickled := io.BytesIO()).dump(self.work)
        except (TypeError, pickle.PicklingError) as error:
            raise UserError(
                f"spawned workers need a copy of the dataset: {cause_of(error)}. Set data.workers=0"
            ) from None
        return pickled.getvalue()

    def __setstate__(self, pickled: bytes) -> None:
        self.work = pickle.loads(pickled)  # from our own parent


class _Indexed(_Sent):
    def __getitem__(self, draw: Any) -> Any:
        try:
            return self.work[draw]
        except UserError as error:
            return error


class _Generated(_Sent, IterableDataset):
    def __iter__(self) -> Iterator[Any]:
        try:
            yield from self.work()
        except UserError as error:
            yield error


class _Pickler(cloudpickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        """A task comes along with its `collate`, but without its modules and optimizers."""
        if isinstance(value, torch.optim.Optimizer):
            return object, ()
        if isinstance(value, torch.nn.Module) and hasattr(value, "run_info"):
            own = {name: each for name, each in vars(value).items() if not name.startswith("__")}  # those are FSDP's
            return object.__new__, (type(value),), own | vars(torch.nn.Module())
        return super().reducer_override(value)


def _as_it_is(batch: Any) -> Any:
    return batch


def _end_with_parent(_: int) -> None:
    """torch's own watch misses a parent that was killed while the worker started."""

    def watch() -> None:
        multiprocessing.parent_process().join()  # type: ignore[union-attr]
        os._exit(0)

    threading.Thread(target=watch, daemon=True).start()
