"""Works out which examples of a `Mixture` a step has, and reads one reader's rows of them."""

import functools
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from .fetching import OF_AN_EXAMPLE, Fetch, or_bad
from .lanes import Cursor, Lanes
from .loader import LoaderSettings
from .orders import EpochOrders, shuffled
from .seeds import Seed, derive_seed, reseed
from .shards import Mixture, Shards

GOLDEN = (5**0.5 - 1) / 2  # the multiples of this lie as evenly between 0 and 1 as any can


class Tally(NamedTuple):
    """Each source's examples so far, and by how many it is behind its share."""

    taken: np.ndarray
    owed: np.ndarray

    def after(self, shares: list[float], size: int) -> "Tally":
        owed, is_on = self.owed + np.multiply(shares, size), np.array(shares) > 0
        counts = np.floor(owed).clip(0).astype(int) * is_on
        while (missing := size - counts.sum()) != 0:
            if missing > 0:
                counts[np.where(is_on, owed - counts, -np.inf).argmax()] += 1
            else:
                counts[np.where(counts > 0, owed - counts, np.inf).argmin()] -= 1
        return Tally(self.taken + counts, owed - counts)


class Piece(NamedTuple):
    """What one reader has of a step."""

    examples: dict[int, Any]  # by their row in the batch
    tally: Tally  # after the step
    cursors: dict[tuple[int, int], Cursor]  # by source and lane, of the lanes that it has read from


class StreamReader:
    """`cursors` has a list for each source, with one for each lane. That of a source with an index is empty."""

    def __init__(self, mixture: Mixture, settings: LoaderSettings, cursors: list[list[Cursor]], buffer: int) -> None:
        self.mixture, self.settings, self.cursors, self.buffer = mixture, settings, list(map(list, cursors)), buffer
        self.lane_counts = list(map(len, cursors))
        # Lanes that follow each other lie far apart in a batch, so that a few examples are spread evenly too.
        self.slots = [np.argsort(np.argsort(np.arange(count) * GOLDEN % 1)) for count in self.lane_counts]

    def pieces(self, rows: range, step: int, first: int, tally: Tally) -> Iterator[Piece]:
        """Gives these rows of each batch from that step on. `first` is its place in the run."""
        sources = [self._open(number, *item) for number, item in enumerate(self.mixture.sources.items())]
        while True:
            before, tally = tally, tally.after(self.mixture.shares(step), self.settings.batch_size)
            numbers, places = (column[rows.start : rows.stop] for column in self._arrange(before.taken, tally.taken))
            piece = Piece({}, tally, {})
            for number, read in enumerate(sources):
                if own := (np.flatnonzero(numbers == number) + rows.start).tolist():
                    examples = read(places[numbers == number], [first + row for row in own], piece)
                    piece.examples.update(zip(own, examples, strict=True))
            yield piece
            step, first = step + 1, first + self.settings.batch_size

    def _arrange(self, starts: np.ndarray, ends: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Returns each row's source, and its place in that source."""
        places, keys = [np.arange(start, end) for start, end in zip(starts, ends, strict=True)], []
        for own, lanes, slots in zip(places, self.lane_counts, self.slots, strict=True):
            if lanes:
                turns = np.arange(len(own)) // lanes
                keys.append((slots[own % lanes] + (turns + 0.5) / max(1, math.ceil(len(own) / lanes))) / lanes)
            else:
                keys.append((np.arange(len(own)) + 0.5) / max(1, len(own)))
        order = np.argsort(np.concatenate(keys), kind="stable")
        return np.repeat(np.arange(len(places)), ends - starts)[order], np.concatenate(places)[order]

    def _open(self, number: int, name: str, source: Any) -> Callable[[np.ndarray, list[int], Piece], list[Any]]:
        seed = derive_seed(self.settings.seed, name)
        if isinstance(source, Shards):
            return functools.partial(self._from_lanes, number, Lanes(source, seed, self.cursors[number], self.buffer))
        orders = EpochOrders(lambda epoch: shuffled(len(source), derive_seed(seed, Seed.EPOCH, epoch)))
        fetch = Fetch(name, self._seed, self.settings.max_bad_examples > 0)
        return lambda places, seeds, _: fetch.examples(source, orders.between(places[0], places[-1] + 1), seeds)

    def _from_lanes(self, source: int, lanes: Lanes, places: np.ndarray, seeds: list[int], piece: Piece) -> list[Any]:
        found = list(map(lanes.take, places.tolist()))
        piece.cursors.update({(source, lane): lanes.cursors[lane] for lane in set((places % lanes.count).tolist())})
        if not lanes.shards.decode:
            return [example for _, _, example in found]
        decoded = []
        for (shard, number, example), place in zip(found, seeds, strict=True):
            self._seed(place)
            decoded.append(decode(lanes.shards, shard, number, example, self.settings.max_bad_examples > 0))
        return decoded

    def _seed(self, place: int) -> None:
        reseed(derive_seed(self.settings.seed, self.settings.split, place))


def decode(shards: Shards, shard: int, number: int, example: Any, may_leave_out: bool) -> Any:
    assert shards.decode
    get = functools.partial(shards.decode, example)
    return or_bad(get, lambda: f"{OF_AN_EXAMPLE} {number} of the shard {shards.name(shard)}", may_leave_out)
