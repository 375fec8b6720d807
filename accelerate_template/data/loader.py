"""Global batches as a pure function of the seed and a position, and this rank's micro-batches of each.

An example's *place* counts all the examples that the loader has given before it, over all epochs and ranks.
"""

import functools
import itertools
import math
import time
from collections.abc import Callable, Generator, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import default_collate, get_worker_info

from ..ranks import get_rank, get_world_size
from .batch import Batch, MicroBatch, group_by_length, micro_batch_rows
from .datasets import Draw, Endless, Feed, RolloutFeed
from .fetching import Bad, Fetch
from .lockstep import Lockstep
from .orders import EpochOrders, Order
from .seeds import Seed, derive_seed, reseed
from .workers import Workers

Collate = Callable[[list[Any]], Any]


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
    micro_batch_tokens: int | None = None
    length_of: Callable[[Any], int] = len
    max_bad_examples: int = 0
    fails_together: bool = False  # a fault in reading is one of all ranks


class Start(NamedTuple):
    """How far the run has come."""

    step: int = 0
    examples: int = 0
    position: Any = None  # in a stream of draws


class Fetcher:
    """Makes this rank's share of a global batch. It is all that a worker gets."""

    def __init__(self, dataset: Any, settings: LoaderSettings, collate: Collate | None) -> None:
        self.dataset, self.settings, self.collate = dataset, settings, collate
        self.rank, self.world_size = get_rank(), get_world_size()
        self._fetch = Fetch(settings.split, self.seed_for, settings.max_bad_examples > 0)

    def shares(self, size: int) -> list[range]:
        return self.all_shares(size)[self.rank]

    def all_shares(self, size: int) -> list[list[range]]:
        return micro_batch_rows(size, self.settings.batch_size, self.settings.micro_batch_size, self.world_size)

    def own_rows(self, size: int) -> range:
        return range(self.shares(size)[0].start, self.shares(size)[-1].stop)

    def seed_for(self, place: int) -> None:
        reseed(derive_seed(self.settings.seed, self.settings.split, place))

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
        size = len(draw.indices)
        batch = Batch([], size, draw.position, draw.checksum, draw if self.settings.keeps_draws else None)
        if self.settings.micro_batch_tokens:
            if rows := self.own_rows(size):
                places = range(first + rows.start, first + rows.stop)
                examples = self._fetch.examples(draw.dataset, draw.indices[rows.start : rows.stop], places)
                self.add_parts(batch, dict(zip(rows, examples, strict=True)), first, ())
            return batch
        for share in self.shares(size):
            rows = share or self.all_shares(size)[0][0][:2]  # BatchNorm needs two
            if part := self.micro_batch(draw, rows, first, batch.bad if share else []):
                batch.parts.append(part if share else part._replace(is_padding=True))
        return batch

    def micro_batch(self, draw: Draw, rows: range, first: int, bad: list[Bad]) -> MicroBatch | None:
        """Adds the examples that raise to `bad`. Returns None if all do."""
        indices, places = draw.indices[rows.start : rows.stop], range(first + rows.start, first + rows.stop)
        if not self.collate and (data := self._fetch.stacked(draw.dataset, indices, places[-1])) is not None:
            return MicroBatch(data, False, places, rows.start)
        examples = _without_bad(
            dict(zip(places, self._fetch.examples(draw.dataset, indices, places), strict=True)), bad
        )
        if not examples:
            return None
        return MicroBatch((self.collate or default_collate)([*examples.values()]), False, [*examples], rows.start)

    def add_parts(self, batch: Batch, examples: dict[int, Any], first: int, shares: Sequence[Sequence[int]]) -> None:
        """Collates examples that are given by their row in the batch, in these groups or else by their length."""
        settings, examples = self.settings, _without_bad(examples, batch.bad)
        if settings.micro_batch_tokens:
            lengths = {row: int(settings.length_of(examples[row])) for row in sorted(examples)}
            groups = group_by_length(lengths, settings.micro_batch_tokens, settings.micro_batch_size)
        else:
            groups = [[row for row in share if row in examples] for share in shares]
        for rows in filter(None, groups):
            if self.collate:
                reseed(derive_seed(settings.seed, Seed.COLLATE, settings.split, first + rows[0]))
            data = (self.collate or default_collate)([examples[row] for row in rows])
            batch.parts.append(MicroBatch(data, False, [first + row for row in rows], rows[0]))


def _without_bad(examples: dict[int, Any], bad: list[Bad]) -> dict[int, Any]:
    bad += [example for example in examples.values() if isinstance(example, Bad)]
    return {key: example for key, example in examples.items() if not isinstance(example, Bad)}


class Loader(Fetcher):
    """Loads a dataset with an index, whose epochs `order` gives, or a stream of draws. Subclasses load other kinds.

    Without `collate`, examples are stacked as torch does it.
    """

    def __init__(
        self, dataset: Any, settings: LoaderSettings, collate: Collate | None, order: Callable[[int], Order] = range
    ) -> None:
        super().__init__(dataset, settings, collate)
        self.order = EpochOrders(order)
        self.workers = Workers(settings.workers, settings.spawns)
        self.lockstep = Lockstep(settings.max_bad_examples, is_training=settings.split == "train")
        self.waited = 0.0  # seconds

    @functools.cached_property
    def calls_task(self) -> bool:
        """Whether the data may use the task as it is by then, change it, and make collectives."""
        return isinstance(self.dataset, Feed | RolloutFeed)

    @property
    def may_be_uneven(self) -> bool:
        """Whether a rank may come to fewer micro-batches than another."""
        return bool(self.settings.micro_batch_tokens or self.settings.max_bad_examples)

    def load(self, device: torch.device, start: Start = Start()) -> Generator[Batch, None, None]:  # noqa: B008
        """Gives the batches that follow. Collective."""
        started = time.perf_counter()
        batches = self._batches(start, pin=device.type == "cuda")
        fails_together = self.settings.fails_together and not self.calls_task
        if self.may_be_uneven or fails_together:
            batches = self.lockstep.keep(batches, fails_together)
        if device.type != "cpu":
            batches = (batch.to(device) for batch in batches)
        for batch in batches:
            self.waited += time.perf_counter() - started
            yield batch
            started = time.perf_counter()

    def advance(self, batch: Batch) -> None:
        """Takes note that the batch has been trained on."""

    def share_positions(self) -> None:
        """Tells all ranks where each one's reading stands, so that a resume need not read up to there. Collective."""

    def describe(self) -> dict[str, str]:
        """For the header."""
        size, tokens = self.settings.batch_size, self.settings.micro_batch_tokens
        return {"batch": f"{size}, in micro-batches of at most {tokens:,} tokens"} if tokens else {}

    def totals(self) -> dict[str, int]:
        """For the log."""
        return {}

    def state_dict(self) -> dict[str, Any]:
        return {"bad": sorted(self.lockstep.bad)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.lockstep.bad = set(state["bad"])

    def _batches(self, start: Start, pin: bool) -> Iterator[Batch]:
        settings, first = self.settings, start.examples
        fetcher = Fetcher(self.dataset, settings, self.collate)
        if isinstance(self.dataset, Endless):
            yield from self.workers.interleave(functools.partial(fetcher.fetch_endless, first, start.position), pin)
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
