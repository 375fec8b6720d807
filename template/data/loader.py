"""Global batches as a pure function of the seed and a position, and this process's share of each."""

import functools
import itertools
import math
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from accelerate.utils import send_to_device
from torch.utils.data import get_worker_info

from ..utils import UserError, get_rank, get_world_size
from ..utils.seeds import derive_seed, reseed
from .arrays import Arrays, Batched
from .orders import Orders
from .workers import in_workers

Draw = tuple[Any, np.ndarray, Any]  # a dataset, the indices of a global batch in it, and the position after it


class Endless(ABC):
    """Training data without a length."""

    checksum = 0  # of the last batch, if processes could disagree on it

    @abstractmethod
    def draws(self, size: int, position: Any) -> Iterator[Draw]: ...


class Part(NamedTuple):
    """A micro-batch. A filler counts for nothing, and keeps a process without examples in step with the others."""

    data: Any
    is_filler: bool
    places: range  # among all the examples that the loader gives


class Batch(NamedTuple):
    parts: list[Part]
    size: int  # over all processes
    position: Any  # where the next batch starts
    checksum: int = 0


class Loading(NamedTuple):
    seed: int
    split: str
    batch_size: int
    micro_batch_size: int | None = None
    workers: int = 0
    total: int | None = None  # examples to load; None is without end
    has_own_order: bool = False  # which may depend on how far training has come


class Loader:
    def __init__(
        self,
        dataset: Any,
        settings: Loading,
        collate: Callable[[list[Any]], Any] | None,
        order: Callable[[int], np.ndarray],
    ) -> None:
        """`order` gives the indices of an epoch. Without `collate`, examples are stacked as torch does it."""
        self.dataset, self.settings, self.collate = dataset, settings, collate
        self.order = Orders(order)
        self.shares = functools.cache(self._shares)
        self.rank, self.world_size = get_rank(), get_world_size()
        self.waited = 0.0  # seconds

    def load(self, device: torch.device, examples: int = 0, position: Any = None) -> Generator[Batch, None, None]:
        """The batches that follow the first `examples`, or for endless data its `position`."""
        on_gpu = device.type == "cuda"
        batches = self._fetch_all(examples, position)
        if self.settings.workers and self.settings.has_own_order:
            batches = self._by_epoch(examples, on_gpu)
        elif self.settings.workers or on_gpu:
            batches = in_workers(batches, self.settings.workers, pin_memory=on_gpu)
        start = time.perf_counter()
        for batch in batches:
            if isinstance(batch, UserError):
                raise batch
            if device.type != "cpu":
                parts = [part._replace(data=send_to_device(part.data, device, on_gpu)) for part in batch.parts]
                batch = batch._replace(parts=parts)
            self.waited += time.perf_counter() - start
            yield batch
            start = time.perf_counter()

    def _shares(self, size: int) -> list[range]:
        """This process's micro-batches within a global batch. Every process has equally many."""
        own = math.ceil(size / self.world_size)
        count = math.ceil(own / (self.settings.micro_batch_size or own))
        edges = [-(-size * (self.rank * count + index) // (self.world_size * count)) for index in range(count + 1)]
        return [range(start, end) for start, end in itertools.pairwise(edges)]

    def _by_epoch(self, first: int, pin_memory: bool) -> Iterator[Any]:
        """New workers for each epoch, whose order this process draws, from the task as it is by then."""
        size, total, length = self.settings.batch_size, self.settings.total or math.inf, self.order.length
        while first < total:
            self.order.between(first, end := int(min(first + size, total)))
            count = 1 + -end % length // size
            yield from in_workers(self._fetch_all(first, None, count), self.settings.workers, pin_memory)
            first += count * size

    def _fetch_all(self, first: int, position: Any, count: int | None = None) -> Iterator[Any]:
        worker, is_endless = get_worker_info(), isinstance(self.dataset, Endless)
        draws = self.dataset.draws(self.settings.batch_size, position) if is_endless else self._draws(first)
        try:
            for index, (source, indices, after) in enumerate(itertools.islice(draws, count)):
                if worker is None or index % worker.num_workers == worker.id:
                    parts = [self._fetch(source, indices, share, first) for share in self.shares(len(indices))]
                    yield Batch(parts, len(indices), after, self.dataset.checksum if is_endless else 0)
                first += len(indices)
        except UserError as error:
            yield error  # raised in a worker, it would come back with a traceback in its message

    def _draws(self, first: int) -> Iterator[Draw]:
        while self.settings.total is None or first < self.settings.total:
            end = int(min(first + self.settings.batch_size, self.settings.total or math.inf))
            yield self.dataset, self.order.between(first, end), None
            first = end

    def _fetch(self, source: Any, indices: np.ndarray, share: range, first: int) -> Part:
        rows = share or range(1)
        places, indices = range(first + rows.start, first + rows.stop), indices[rows.start : rows.stop]
        if isinstance(source, Batched) and self.collate is None:
            if type(source) is not Arrays:  # which draws nothing
                self._seed(places[-1])
            return Part(source[indices], not share, places)
        if type(source) is list:  # nothing draws but `collate`, so one seed is enough
            self._seed(places[-1])
            examples = [source[index] for index in indices.tolist()]
        else:
            examples = list(self._seeded(source, indices.tolist(), places))
        return Part((self.collate or torch.utils.data.default_collate)(examples), not share, places)

    def _seeded(self, source: Any, indices: list[int], places: range) -> Iterable[Any]:
        for index, place in zip(indices, places, strict=True):
            self._seed(place)
            yield source[index]

    def _seed(self, place: int) -> None:
        reseed(derive_seed(self.settings.seed, self.settings.split, place))
