"""Global batches as a pure function of the seed and a position, and this process's share of each."""

import functools
import itertools
import math
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import get_worker_info

from ..utils import get_rank, get_world_size
from ..utils.seeds import derive_seed, reseed
from .arrays import Arrays, Batched
from .moving import to_device
from .orders import Orders
from .workers import Workers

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
    places: Sequence[int]  # among all the examples that the loader gives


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
    spawns: bool = False  # its workers, instead of forking them


class Fetcher:
    """Makes this process's share of a global batch. It is all that a worker gets."""

    def __init__(self, dataset: Any, settings: Loading, collate: Callable[[list[Any]], Any] | None) -> None:
        self.dataset, self.settings, self.collate = dataset, settings, collate
        self.rank, self.world_size = get_rank(), get_world_size()

    def __getitem__(self, draw: tuple[int, np.ndarray]) -> Batch:
        """Takes the batch's first place in the run, and its indices."""
        return self._batch(self.dataset, *draw)

    def endless(self, first: int, position: Any) -> Iterator[Batch]:
        """Each worker reads everything, and fetches its turn of the batches."""
        worker = get_worker_info()
        for turn, (source, indices, after) in enumerate(self.dataset.draws(self.settings.batch_size, position)):
            if worker is None or turn % worker.num_workers == worker.id:
                yield self._batch(source, first, indices, after, self.dataset.checksum)
            first += len(indices)

    def shares(self, size: int) -> list[range]:
        """This process's micro-batches within a global batch. Every process has equally many."""
        return _shares(size, self.settings.micro_batch_size, self.rank, self.world_size)

    def _batch(self, source: Any, first: int, indices: np.ndarray, position: Any = None, checksum: int = 0) -> Batch:
        parts = [self._fetch(source, indices, share, first) for share in self.shares(len(indices))]
        return Batch(parts, len(indices), position, checksum)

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


@functools.cache
def _shares(size: int, micro_batch_size: int | None, rank: int, world_size: int) -> list[range]:
    own = math.ceil(size / world_size)
    count = math.ceil(own / (micro_batch_size or own))
    edges = [-(-size * (rank * count + index) // (world_size * count)) for index in range(count + 1)]
    return [range(start, end) for start, end in itertools.pairwise(edges)]


class Loader(Fetcher):
    def __init__(
        self,
        dataset: Any,
        settings: Loading,
        collate: Callable[[list[Any]], Any] | None,
        order: Callable[[int], np.ndarray],
    ) -> None:
        """`order` gives the indices of an epoch. Without `collate`, examples are stacked as torch does it."""
        super().__init__(dataset, settings, collate)
        self.order = Orders(order)
        self.workers = Workers(settings.workers, settings.spawns)
        self.waited = 0.0  # seconds

    def load(self, device: torch.device, examples: int = 0, position: Any = None) -> Generator[Batch, None, None]:
        """The batches that follow the first `examples`, or for endless data its `position`."""
        on_gpu, start = device.type == "cuda", time.perf_counter()
        for batch in self._batches(examples, position, pinned=on_gpu):
            if device.type != "cpu":
                parts = [part._replace(data=to_device(part.data, device)) for part in batch.parts]
                batch = batch._replace(parts=parts)
            self.waited += time.perf_counter() - start
            yield batch
            start = time.perf_counter()

    def _batches(self, first: int, position: Any, pinned: bool) -> Iterator[Batch]:
        settings = self.settings
        fetcher = Fetcher(self.dataset, settings, self.collate)
        if isinstance(self.dataset, Endless):
            yield from self.workers.run(functools.partial(fetcher.endless, first, position), pinned)
        elif settings.workers and settings.has_own_order:
            # Workers fetch ahead, but an epoch's order must be drawn from the task as it is by then.
            size, total, length = settings.batch_size, settings.total or math.inf, self.order.length
            while first < total:
                count = 1 + -int(min(first + size, total)) % length // size
                yield from self.workers.fetch(fetcher, itertools.islice(self._draws(first), count), pinned)
                first += count * size
        else:
            yield from self.workers.fetch(fetcher, self._draws(first), pinned, stay=settings.split != "train")

    def _draws(self, first: int) -> Iterator[tuple[int, np.ndarray]]:
        while self.settings.total is None or first < self.settings.total:
            end = int(min(first + self.settings.batch_size, self.settings.total or math.inf))
            yield first, self.order.between(first, end)
            first = end
