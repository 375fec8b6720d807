"""The loaders of `Shards` and `Mixture`: one for training, and one that gives each example once."""

import functools
import itertools
import math
import resource
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import numpy as np
from torch.utils.data import get_worker_info

from ..config.schema import Data
from ..console import note
from ..distributed.group import all_gather_object
from ..errors import UserError
from ..files import digest
from .batch import Batch
from .datasets import Draw
from .fetching import Bad
from .lanes import Cursor, choose_lanes, sizes_of
from .loader import Collate, Fetcher, Loader, LoaderSettings, Start
from .seeds import Seed, derive_seed, reseed
from .shards import Mixture, Shards
from .stream_reader import Piece, StreamReader, Tally, decode
from .workers import packed, unpacked

ALONE = "train"  # the name of `Shards` that are in no mixture
BLOCK = 64  # examples that evaluation reads under one seed


class StreamLoader(Loader):
    """Each worker reads and decodes some rows of every batch, and this process collates them."""

    def __init__(
        self, dataset: Shards | Mixture, settings: LoaderSettings, collate: Collate | None, data: Data
    ) -> None:
        super().__init__(dataset, settings, collate)
        self.data = data
        self.mixture = dataset if isinstance(dataset, Mixture) else Mixture({ALONE: dataset}, {ALONE: 1})
        self.tally = Tally(np.zeros(len(self.mixture.sources), int), np.zeros(len(self.mixture.sources)))
        self.cursors = [[Cursor()] * self._count_lanes(source) for source in self.mixture.sources.values()]
        self._read_here: set[tuple[int, int]] = set()  # the lanes, since the ranks last told each other
        self._identities = list(map(_identity, self.mixture.sources.values()))
        self._earlier = np.zeros(len(self.mixture.sources), int)  # examples from before a source was changed
        with suppress(ValueError, OSError):  # each lane keeps a file open
            resource.setrlimit(resource.RLIMIT_NOFILE, [resource.getrlimit(resource.RLIMIT_NOFILE)[1]] * 2)  # type: ignore[arg-type]

    def _count_lanes(self, source: object) -> int:
        if not isinstance(source, Shards):
            return 0
        sizes = sizes_of(source)
        return (
            min(self.data.lanes, int(np.count_nonzero(sizes)))
            if self.data.lanes
            else choose_lanes(sizes, self.settings.batch_size)
        )

    @property
    def may_be_uneven(self) -> bool:
        return super().may_be_uneven or not all(map(all, self.all_shares(self.settings.batch_size)))

    def _batches(self, start: Start, pin: bool) -> Iterator[Batch]:
        size, first = self.settings.batch_size, start.examples
        reader = StreamReader(self.mixture, self.settings, self.cursors, self.data.shuffle_buffer)
        work = functools.partial(_pieces, reader, self.own_rows(size), start, self.tally)
        all_pieces = self.workers.interleave(work, pin=False)
        while True:
            pieces = [unpacked(piece) for piece in itertools.islice(all_pieces, max(1, self.settings.workers))]
            examples = {row: example for piece in pieces for row, example in piece.examples.items()}
            batch = Batch([], size, marks=(pieces[0].tally, [piece.cursors for piece in pieces]))
            if self.settings.keeps_draws:
                whole = {row: example for theirs in all_gather_object(examples) for row, example in theirs.items()}
                rows = [row for row in sorted(whole) if not isinstance(whole[row], Bad)]
                batch.draw = Draw(list(map(whole.get, rows)), np.arange(len(rows)), None)
            self.add_parts(batch, examples, first, self.shares(size))
            yield batch
            first += size

    def advance(self, batch: Batch) -> None:
        self.tally, of_readers = batch.marks
        for cursors in of_readers:
            self._read_here.update(cursors)
            self._move_on(cursors)

    def share_positions(self) -> None:
        own = {(source, lane): self.cursors[source][lane] for source, lane in self._read_here}
        for cursors in all_gather_object(own):
            self._move_on(cursors)
        self._read_here = set()

    def _move_on(self, cursors: dict[tuple[int, int], Cursor]) -> None:
        for (source, lane), cursor in cursors.items():
            self.cursors[source][lane] = max(cursor, self.cursors[source][lane])

    def describe(self) -> dict[str, str]:
        sources = zip(self.mixture.sources.items(), self.cursors, strict=True)
        lanes = [f"{len(own)} on {len(source.shards):,} {name} shards" for (name, source), own in sources if own]
        return super().describe() | {"lanes": ", ".join(lanes)}

    def totals(self) -> dict[str, int]:
        names = self.mixture.sources if self.mixture is self.dataset else ()
        return {
            f"data/{name}/examples": int(count)
            for name, count in zip(names, self.tally.taken + self._earlier, strict=False)
        }

    def state_dict(self) -> dict[str, Any]:
        sources = {
            name: {
                "taken": int(self.tally.taken[number]),
                "owed": float(self.tally.owed[number]),
                "earlier": int(self._earlier[number]),
                "cursors": np.array(self.cursors[number], np.int64).reshape(-1, len(Cursor())),
                "identity": self._identities[number],
            }
            for number, name in enumerate(self.mixture.sources)
        }
        return super().state_dict() | {"sources": sources, "lanes": self.data.lanes}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        if (lanes := state.get("lanes", self.data.lanes)) != self.data.lanes:
            raise UserError(f"data.lanes is fixed for a run, and was {lanes or 'unset'} when this one began")
        for number, name in enumerate(self.mixture.sources):
            if not (saved := state.get("sources", {}).get(name)):
                continue
            cursors = [Cursor(*row) for row in saved["cursors"].tolist()]
            self._earlier[number], self.tally.owed[number] = saved["earlier"], saved["owed"]
            if saved["identity"] == self._identities[number]:
                self.tally.taken[number], self.cursors[number] = saved["taken"], cursors
            else:
                note(f"the {name} data has changed, so it begins a new pass")
                passes = 1 + max((cursor.passes for cursor in cursors), default=0)
                self.cursors[number] = [Cursor(passes=passes)] * len(self.cursors[number])
                self._earlier[number] += saved["taken"]


def _identity(source: Any) -> str:
    return digest([facts.size for facts in source.facts] if isinstance(source, Shards) else "indexed")


def _pieces(reader: StreamReader, rows: range, start: Start, tally: Tally) -> Iterator[Piece | bytes]:
    if not (worker := get_worker_info()):
        return reader.pieces(rows, start.step, start.examples, tally)
    begin, end = (len(rows) * number // worker.num_workers for number in (worker.id, worker.id + 1))
    return map(packed, reader.pieces(rows[begin:end], start.step, start.examples, tally))


class ShardsOnce(Loader):
    """For evaluation. With `settings.total`, it takes about so many examples, from the starts of the shards."""

    may_be_uneven = True

    def _batches(self, start: Start, pin: bool) -> Iterator[Batch]:
        fetcher = Fetcher(self.dataset, self.settings, self.collate)
        return self.workers.interleave(functools.partial(_batches_once, fetcher), pin)


def _batches_once(fetcher: Fetcher) -> Iterator[Batch]:
    size, examples = math.ceil(fetcher.settings.batch_size / fetcher.world_size), _own_examples(fetcher)
    while some := dict(itertools.islice(examples, size)):
        batch, places, most = Batch([], len(some)), list(some), fetcher.settings.micro_batch_size or size
        fetcher.add_parts(batch, some, 0, [places[start : start + most] for start in range(0, len(places), most)])
        yield batch


def _own_examples(fetcher: Fetcher) -> Iterator[tuple[int, Any]]:
    """Gives each with a place that tells its shard and its number. Where shards are too few, readers share one."""
    shards, settings, worker = fetcher.dataset, fetcher.settings, get_worker_info()
    reader = fetcher.rank + fetcher.world_size * (worker.id if worker else 0)
    readers, count = fetcher.world_size * (worker.num_workers if worker else 1), len(shards.shards)
    for shard in range(reader % count, count, readers):
        sharers = range(shard, readers, count) if readers > count else range(reader, reader + 1)
        quota = len(range(shard, settings.total, count)) if settings.total else None
        examples = enumerate(itertools.islice(shards.examples(shard), quota))
        for block in itertools.count():
            reseed(derive_seed(settings.seed, Seed.READ, settings.split, shard, block))
            if not (some := list(itertools.islice(examples, BLOCK))):
                break
            for number, example in some:
                if sharers[number % len(sharers)] == reader:
                    if shards.decode:
                        fetcher.seed_for(shard << 40 | number)
                        example = decode(shards, shard, number, example, may_leave_out=False)
                    yield shard << 40 | number, example
