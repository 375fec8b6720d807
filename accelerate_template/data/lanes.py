"""How any number of readers get the same examples out of `Shards`, and each reads only a part.

A run has a fixed number of lanes, and a source's example number p comes from lane p % lanes. A lane reads whole shards,
which each pass deals out anew. It shuffles a block at a time, so its position is a shard and a count: there is no
buffer to save or to lose. A batch is sorted by lane, so a reader's rows touch few lanes.
"""

import heapq
import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from ..errors import UserError
from .seeds import Seed, derive_seed, reseed
from .shards import Shards

MOST_LANES = 1024
COVERAGE = 0.97  # the share of the examples that one pass must see, by the shards' sizes


class Cursor(NamedTuple):
    taken: int = 0  # examples of the lane, in all
    passes: int = 0
    finished: int = 0  # shards of this pass
    used: int = 0  # examples of the next one


def sizes_of(shards: Shards) -> np.ndarray:
    """Shards that are no files count as equal."""
    sizes = [facts.size for facts in shards.facts]
    return np.array(sizes, float) if None not in sizes and any(sizes) else np.ones(len(sizes))


def deal(sizes: np.ndarray, lanes: int, order: np.ndarray) -> np.ndarray:
    """Returns each shard's lane. The largest shard left goes to the lane that has least; `order` settles ties."""
    totals, owners = [(0.0, lane) for lane in range(lanes)], np.zeros(len(sizes), int)
    by_size = order[np.argsort(-sizes[order], kind="stable")]
    for shard, size in zip(by_size.tolist(), sizes[by_size].tolist(), strict=True):
        total, lane = totals[0]
        heapq.heapreplace(totals, (total + size, lane))
        owners[shard] = lane
    return owners


def choose_lanes(sizes: np.ndarray, batch_size: int) -> int:
    """Returns the most that the shards fill evenly, with two or more each. Each lane keeps a shard open.

    It should divide the batch size, or readers would share lanes.
    """

    def coverage(lanes: int) -> float:
        totals = np.bincount(deal(sizes, lanes, np.arange(len(sizes))), sizes, lanes)
        return np.minimum(totals, totals.mean()).sum() / totals.sum()

    def best_of(counts: list[int]) -> int:
        even = filter(lambda lanes: coverage(lanes) >= COVERAGE, counts)
        best = next(even)
        whole = (lanes for lanes in itertools.takewhile(lambda lanes: 2 * lanes >= best, even) if not shards % lanes)
        return next(whole, best) if shards % best and coverage(best) < 0.99 else best  # so that a pass is exact

    shards = int(np.count_nonzero(sizes))
    most = max(1, min(shards // 2, batch_size, max(64, batch_size // 4), MOST_LANES))
    lanes = best_of([lanes for lanes in range(most, 0, -1) if not batch_size % lanes])
    return max(lanes, best_of([lanes for lanes in (8, 4, 1) if lanes <= most])) if lanes < 4 else lanes


class Lanes:
    """One reader's view of a source. It opens a lane when it first needs an example of it."""

    def __init__(self, shards: Shards, seed: int, cursors: list[Cursor], shuffle_buffer: int) -> None:
        self.shards, self.seed, self.cursors, self.count = shards, seed, list(cursors), len(cursors)
        self.block = max(1, shuffle_buffer // self.count)
        self._sizes = sizes_of(shards)
        self._open: dict[int, Iterator[tuple[Cursor, Any]]] = {}
        self._deals: dict[int, tuple[np.ndarray, np.ndarray]] = {}

    def take(self, place: int) -> tuple[int, int, Any]:
        """Returns an example, after its shard and its number there. Those that it passes over are other readers'."""
        index, lane = divmod(place, self.count)
        if lane not in self._open:
            self._open[lane] = self._examples(lane, self.cursors[lane])
        others = index - self.cursors[lane].taken
        self.cursors[lane], found = next(itertools.islice(self._open[lane], others, None))
        return found

    def _dealt(self, lane: int, passes: int) -> list[int]:
        if passes not in self._deals:
            generator = np.random.RandomState(derive_seed(self.seed, Seed.LANES, passes))
            order, names = generator.permutation(len(self._sizes)), generator.permutation(self.count)
            self._deals = dict(list(self._deals.items())[-3:])
            self._deals[passes] = order, names[deal(self._sizes, self.count, order)][order]
        order, owners = self._deals[passes]
        return order[owners == lane].tolist()

    def _examples(self, lane: int, start: Cursor) -> Iterator[tuple[Cursor, Any]]:
        taken, passes, finished, used = start
        empty: set[int] = set()  # the shards that gave nothing, since the last one that gave something
        while len(empty) < len(self._sizes):
            for shard in self._dealt(lane, passes)[finished:]:
                count = 0
                for count, (number, example) in enumerate(self._shuffled(shard, passes), 1):
                    if count > used:
                        taken += 1
                        yield Cursor(taken, passes, finished, count), (shard, number, example)
                if count < used:
                    problem = (
                        f"the shard {self.shards.name(shard)} has {count:,} examples, but the run had read {used:,}"
                    )
                    raise UserError(f"{problem} of it. It was cut short, or `read` has changed")
                empty.clear() if count else empty.add(shard)
                finished, used = finished + 1, 0
            passes, finished = passes + 1, 0
        raise UserError(f"no shard has an example, such as {self.shards.name(0)}")

    def _shuffled(self, shard: int, passes: int) -> Iterator[tuple[int, Any]]:
        """Other code draws between two blocks, so each is read under a seed of its own."""
        examples = enumerate(self.shards.examples(shard))
        for number in itertools.count():
            reseed(derive_seed(self.seed, Seed.READ, passes, shard, number))
            block = list(itertools.islice(examples, self.block))
            yield from map(block.__getitem__, np.random.permutation(len(block)).tolist())
            if len(block) < self.block:
                return
