"""Global batches as a pure function of the seed and a position, and this process's share of each."""

import functools
import itertools
import math
import multiprocessing
import os
import signal
import threading
import time
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from accelerate.utils import send_to_device
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

from ..run.stopping import STOP_SIGNALS
from ..task import Task
from ..utils import UserError, get_rank, get_world_size
from ..utils.seeds import derive_seed, reseed
from .arrays import Batched
from .stream import Stream


class Part(NamedTuple):
    """A micro-batch. A filler counts for nothing, and keeps a process without examples in step with the others."""

    data: Any
    is_filler: bool


class Batch(NamedTuple):
    parts: list[Part]
    size: int  # over all processes
    position: Any  # where the next batch starts


class Batches:
    def __init__(self, task: Task, split: str) -> None:
        self.task, self.split, self.config = task, split, task.config
        self.dataset = task.dataset(split)
        self.rank, self.world_size = get_rank(), get_world_size()
        self.waited = 0.0  # seconds
        self.total: int | None = None  # examples to load; None is without end
        epochs = self.config.train.epochs if split == "train" else 1
        if isinstance(self.dataset, Stream):
            if epochs:
                raise UserError("a stream has no known length: use train.steps or train.time, not train.epochs")
        elif split == "train" and self.config.data.streaming:
            raise UserError(f"{type(task).__name__} does not stream: leave out data.streaming")
        elif len(self.dataset) == 0:
            raise UserError(f"the {split} data is empty")
        elif epochs:
            self.total = math.ceil(epochs * len(self.dataset))
        self._order = functools.lru_cache(2)(self._shuffle)

    def load(self, device: torch.device, examples: int = 0, position: Any = None) -> Iterator[Batch]:
        """The batches that follow the first `examples`, or for a stream its `position`."""
        workers, on_gpu = self.config.data.workers, device.type == "cuda"
        batches = self._fetch_all(examples, position)
        if workers or on_gpu:
            batches = _in_workers(batches, workers, pin_memory=on_gpu)
        start = time.perf_counter()
        for batch in batches:
            if isinstance(batch, UserError):
                raise batch
            if device.type != "cpu":
                batch = batch._replace(parts=send_to_device(batch.parts, device, non_blocking=on_gpu))
            self.waited += time.perf_counter() - start
            yield batch
            start = time.perf_counter()

    def shares(self, size: int) -> list[range]:
        """This process's micro-batches within a global batch. Every process has equally many."""
        own = math.ceil(size / self.world_size)
        count = math.ceil(own / (self.config.train.micro_batch_size or own))
        edges = [-(-size * (self.rank * count + index) // (self.world_size * count)) for index in range(count + 1)]
        return [range(start, end) for start, end in itertools.pairwise(edges)]

    def _fetch_all(self, first: int, position: Any) -> Iterator[Any]:
        worker = get_worker_info()
        try:
            for index, (source, indices, after) in enumerate(self._draws(first, position)):
                if worker is None or index % worker.num_workers == worker.id:
                    parts = [self._fetch(source, indices, share, first) for share in self.shares(len(indices))]
                    yield Batch(parts, len(indices), after)
                first += len(indices)
        except UserError as error:
            yield error  # raised in a worker, it would come back with a traceback in its message

    def _draws(self, first: int, position: Any) -> Iterator[tuple[Any, np.ndarray, Any]]:
        size = self.config.train.batch_size
        if isinstance(self.dataset, Stream):
            yield from self.dataset.draws(size, position)
            return
        while self.total is None or first < self.total:
            end, pieces = min(first + size, self.total or first + size), []
            while first < end:  # a batch may reach into the next epoch
                epoch, offset = divmod(first, len(self.dataset))
                pieces.append(self._order(epoch)[offset : offset + end - first])
                first += len(pieces[-1])
            yield self.dataset, pieces[0] if len(pieces) == 1 else np.concatenate(pieces), None

    def _shuffle(self, epoch: int) -> np.ndarray:
        if self.split != "train":
            return np.arange(len(self.dataset))
        # RandomState, unlike numpy's newer generators, gives the same numbers in every version.
        return np.random.RandomState(derive_seed(self.config.seed, "epoch", epoch)).permutation(len(self.dataset))

    def _fetch(self, source: Any, indices: np.ndarray, share: range, first: int) -> Part:
        places = share or range(1)
        if isinstance(source, Batched) and type(self.task).collate is Task.collate:
            return Part(source[indices[places.start : places.stop]], not share)
        examples = []
        for place in places:
            reseed(derive_seed(self.config.seed, self.split, first + place))
            examples.append(source[int(indices[place])])
        return Part(self.task.collate(examples), not share)


class _Forked(IterableDataset):
    """Each worker runs its own forked copy of a generator that has not started."""

    def __init__(self, batches: Iterator[Any]) -> None:
        self.batches = batches

    def __iter__(self) -> Iterator[Any]:
        return self.batches


def _end_with_parent() -> None:
    """torch's own watch misses a parent that was killed while the worker started."""
    multiprocessing.parent_process().join()  # type: ignore[union-attr]
    os._exit(0)


def _in_workers(batches: Iterator[Any], workers: int, pin_memory: bool) -> Iterator[Any]:
    loader = DataLoader(
        _Forked(batches),
        batch_size=None,
        collate_fn=lambda batch: batch,
        num_workers=workers,
        pin_memory=pin_memory,
        worker_init_fn=lambda _: threading.Thread(target=_end_with_parent, daemon=True).start(),
        multiprocessing_context="fork" if workers else None,
    )
    # Launchers signal the workers too, and a dead worker would crash us before we save. They inherit this mask.
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
    try:
        return iter(loader)
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
