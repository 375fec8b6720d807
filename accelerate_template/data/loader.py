"""Global batches as a pure function of the seed and a position, and this rank's micro-batches of each.

An example's *place* counts all the examples that the loader has given before it, over all epochs and ranks.
"""

import copy
import dataclasses
import functools
import itertools
import math
import time
from collections.abc import Callable, Generator, Iterator, Mapping, MutableMapping, Sequence
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import default_collate, get_worker_info

from ..errors import UserError
from ..ranks import get_rank, get_world_size
from .datasets import Arrays, Batched, Draw, Endless
from .seeds import derive_seed, reseed
from .workers import Workers

Collate = Callable[[list[Any]], Any]


class MicroBatch(NamedTuple):
    data: Any
    is_padding: bool  # it counts for nothing, and keeps a rank without examples in step with the others
    places: Sequence[int]
    offset: int = 0  # of its first example in the global batch


@dataclasses.dataclass
class Batch:
    """This rank's share of a global batch."""

    parts: list[MicroBatch]
    size: int  # over all ranks
    position: Any = None  # of data without an end: where the next batch starts
    checksum: int = 0
    draw: Draw | None = None  # for a replay

    def pin_memory(self) -> "Batch":
        """The DataLoader's pinning thread calls this."""
        return self._map(_pinned)

    def to(self, device: torch.device) -> "Batch":
        def move(value: Any) -> Any:
            is_async = device.type == "cuda" and isinstance(value, torch.Tensor)
            return _pinned(value).to(device, non_blocking=True) if is_async else value.to(device)

        return self._map(move)

    def _map(self, function: Callable[[Any], Any]) -> "Batch":
        parts = [part._replace(data=map_batch(function, part.data)) for part in self.parts]
        return dataclasses.replace(self, parts=parts)


def _pinned(value: Any) -> Any:
    """torch pins only dense tensors on the host, and none whose elements share memory, as after `expand`."""
    if not (isinstance(value, torch.Tensor) and value.is_cpu and value.layout == torch.strided):
        return value
    return (value.contiguous() if 0 in value.stride() else value).pin_memory()


def map_batch(function: Callable[[Any], Any], value: Any) -> Any:
    """Applies the function to all in a batch that has a method `to`, and keeps the containers' types."""
    if hasattr(value, "to"):
        return function(value)
    if isinstance(value, list | tuple):
        return getattr(value, "_make", type(value))(map_batch(function, item) for item in value)
    if isinstance(value, Mapping):
        mapped = copy.copy(value) if isinstance(value, MutableMapping) else {}
        for key, item in value.items():
            mapped[key] = map_batch(function, item)
        return mapped
    if dataclasses.is_dataclass(value) or isinstance(value, SimpleNamespace):
        value = copy.copy(value)
        for name in list(getattr(value, "__dict__", None) or value.__slots__):
            object.__setattr__(value, name, map_batch(function, getattr(value, name)))  # it may be frozen
    return value


class LoaderSettings(NamedTuple):
    seed: int
    split: str
    batch_size: int
    micro_batch_size: int | None = None
    workers: int = 0
    total: int | None = None  # examples to load; None is without end
    has_own_order: bool = False  # which may depend on how far training has come
    spawns: bool = False  # its workers, instead of forking them
    keeps_draws: bool = False


@functools.cache
def micro_batch_rows(size: int, full_size: int, micro_batch_size: int | None, world_size: int) -> list[list[range]]:
    """Returns each rank's micro-batches within a global batch. All ranks have equally many, of nearly one size.

    Where their size divides the shares of a full batch, a short one too is cut alike on any number of ranks.
    """
    if micro_batch_size and full_size % (micro_batch_size * world_size) == 0:
        pieces = math.ceil(size / micro_batch_size)
    else:
        most = math.ceil(size / world_size)
        pieces = world_size * math.ceil(most / (micro_batch_size or most))
    count = math.ceil(pieces / world_size)
    edges = [min(size, math.ceil(size * index / pieces)) for index in range(world_size * count + 1)]
    rows = [range(start, end) for start, end in itertools.pairwise(edges)]
    return [rows[rank * count : (rank + 1) * count] for rank in range(world_size)]


class Fetcher:
    """Makes this rank's share of a global batch. It is all that a worker gets."""

    def __init__(self, dataset: Any, settings: LoaderSettings, collate: Collate | None) -> None:
        self.dataset, self.settings, self.collate = dataset, settings, collate
        self.rank, self.world_size = get_rank(), get_world_size()

    def shares(self, size: int) -> list[range]:
        return self.all_shares(size)[self.rank]

    def all_shares(self, size: int) -> list[list[range]]:
        return micro_batch_rows(size, self.settings.batch_size, self.settings.micro_batch_size, self.world_size)

    def fetch(self, request: tuple[int, np.ndarray]) -> Batch:
        """Takes the batch's first place, and its indices in the dataset."""
        first, indices = request
        return self._batch(Draw(self.dataset, indices, None), first)

    def fetch_endless(self, first: int, position: Any) -> Iterator[Batch]:
        """Each worker reads everything, and fetches its turn of the batches."""
        worker = get_worker_info()
        for turn, draw in enumerate(self.dataset.draws(self.settings.batch_size, position)):
            if worker is None or turn % worker.num_workers == worker.id:
                yield self._batch(draw, first)
            first += len(draw.indices)

    def _batch(self, draw: Draw, first: int) -> Batch:
        parts = []
        for share in self.shares(len(draw.indices)):
            rows = share or self.all_shares(len(draw.indices))[0][0][:2]  # BatchNorm needs two
            places = range(first + rows.start, first + rows.stop)
            data = self.collated(draw.dataset, draw.indices[rows.start : rows.stop], places)
            parts.append(MicroBatch(data, not share, places, rows.start))
        return Batch(
            parts, len(draw.indices), draw.position, draw.checksum, draw if self.settings.keeps_draws else None
        )

    def collated(self, dataset: Any, indices: np.ndarray, places: range) -> Any:
        """Fetches each example under the seed of its place, so that augmentation is the same on any processes."""
        if isinstance(dataset, Batched) and self.collate is None:
            if type(dataset) is not Arrays:  # which draws nothing
                self._seed(places[-1])
            return dataset[indices]
        if type(dataset) is list:  # nothing draws but `collate`, so one seed is enough
            self._seed(places[-1])
            examples = [dataset[index] for index in indices.tolist()]
        else:
            examples = []
            for index, place in zip(indices.tolist(), places, strict=True):
                self._seed(place)
                try:
                    examples.append(dataset[index])
                except Exception as error:
                    error.add_note(f"It came from the example at index {index} of the {self.settings.split} data.")
                    raise
        return (self.collate or default_collate)(examples)

    def _seed(self, place: int) -> None:
        reseed(derive_seed(self.settings.seed, self.settings.split, place))


class EpochOrders:
    """Each epoch's indices, drawn when its first batch is, and kept for as long as it lasts."""

    def __init__(self, draw: Callable[[int], np.ndarray]) -> None:
        self.draw = draw
        self.drawn: dict[int, np.ndarray] = {}

    @functools.cached_property
    def length(self) -> int:
        self.drawn[0] = self.draw(0)
        return len(self.drawn[0])

    def between(self, first: int, end: int) -> np.ndarray:
        """Returns the indices at these places. They may reach into the next epoch."""
        epoch, start = divmod(first, self.length)
        if start + end - first <= self.length and self.drawn.keys() == {epoch}:
            return self.drawn[epoch][start : start + end - first]
        epochs = range(first // self.length, (end - 1) // self.length + 1)
        if self.drawn.keys() != set(epochs):
            self.drawn = {epoch: self.drawn[epoch] if epoch in self.drawn else self._draw(epoch) for epoch in epochs}
        pieces = []
        for epoch, order in self.drawn.items():
            start = epoch * self.length
            pieces.append(order[max(0, first - start) : end - start])
        return pieces[0] if len(pieces) == 1 else np.concatenate(pieces)

    def _draw(self, epoch: int) -> np.ndarray:
        if len(order := self.draw(epoch)) != self.length:
            raise UserError(f"epoch_order gave {len(order)} indices for epoch {epoch}, but {self.length} for epoch 0")
        return order

    def state_dict(self) -> dict[int, np.ndarray]:
        return self.drawn

    def load_state_dict(self, state: dict[int, np.ndarray]) -> None:
        self.drawn = {epoch: order for epoch, order in state.items() if len(order) == self.length}


class Loader(Fetcher):
    """`order` gives the indices of an epoch. Without `collate`, examples are stacked as torch does it."""

    def __init__(
        self, dataset: Any, settings: LoaderSettings, collate: Collate | None, order: Callable[[int], np.ndarray]
    ) -> None:
        super().__init__(dataset, settings, collate)
        self.order = EpochOrders(order)
        self.workers = Workers(settings.workers, settings.spawns)
        self.waited = 0.0  # seconds

    def load(self, device: torch.device, examples: int = 0, position: Any = None) -> Generator[Batch, None, None]:
        """Gives the batches that follow the first `examples`, or for data without an end its `position`."""
        start = time.perf_counter()
        for batch in self._batches(examples, position, pin=device.type == "cuda"):
            if device.type != "cpu":
                batch = batch.to(device)
            self.waited += time.perf_counter() - start
            yield batch
            start = time.perf_counter()

    def _batches(self, first: int, position: Any, pin: bool) -> Iterator[Batch]:
        settings = self.settings
        fetcher = Fetcher(self.dataset, settings, self.collate)
        if isinstance(self.dataset, Endless):
            yield from self.workers.interleave(functools.partial(fetcher.fetch_endless, first, position), pin)
        elif settings.workers and settings.has_own_order:
            # Workers fetch ahead, but an epoch's order must be drawn from the task as it is by then.
            while first < self._total:
                count = self._batches_before_next_order(first)
                yield from self.workers.map(fetcher.fetch, itertools.islice(self._requests(first), count), pin)
                first += count * settings.batch_size
        else:
            yield from self.workers.map(fetcher.fetch, self._requests(first), pin, persist=settings.split != "train")

    @property
    def _total(self) -> float:
        return self.settings.total or math.inf

    def _end_of_batch(self, first: int) -> int:
        return int(min(first + self.settings.batch_size, self._total))

    def _batches_before_next_order(self, first: int) -> int:
        """Counts this batch, and those after it that fit into the epoch in which it ends."""
        end = self._end_of_batch(first)
        end_of_epoch = math.ceil(end / self.order.length) * self.order.length
        return 1 + (end_of_epoch - end) // self.settings.batch_size

    def _requests(self, first: int) -> Iterator[tuple[int, np.ndarray]]:
        while first < self._total:
            end = self._end_of_batch(first)
            yield first, self.order.between(first, end)
            first = end
