"""Simulates 1,024 readers of 10,000 shards in one process, and counts the rows that they read."""

import itertools
from collections.abc import Iterator

import numpy as np

from .measuring import print_table
from accelerate_template import Shards
from accelerate_template.data.lanes import Cursor, Lanes, choose_lanes, sizes_of

SHARDS, READERS, BATCH, STEPS = 10_000, 1024, 4096, 300


def run() -> None:
    lengths, count = np.random.default_rng(0).integers(150, 251, SHARDS), [0]

    def read(shard: int) -> Iterator[tuple[int, int]]:
        for row in range(lengths[shard]):
            count[0] += 1
            yield shard, row

    shards = Shards(range(SHARDS), read)
    lanes = choose_lanes(sizes_of(shards), BATCH)

    def steps(
        readers: int, cursors: list[Cursor], first: int, end: int
    ) -> tuple[list[tuple[int, int, object]], list[Cursor], int]:
        count[0], seen, furthest = 0, [], list(cursors)
        by_lane, view = np.argsort(np.arange(BATCH) % lanes, kind="stable"), Lanes(shards, 0, cursors, 10_000)
        for rows in np.array_split(by_lane, readers):
            view.cursors, view._open = list(cursors), {}  # a reader of its own, with the deals that all work out alike
            seen += [view.take(step * BATCH + row) for step, row in itertools.product(range(first, end), rows.tolist())]
            furthest = list(map(max, furthest, view.cursors))
        return sorted(seen), furthest, count[0]

    seen, cursors, reads = steps(READERS, [Cursor()] * lanes, 0, STEPS)
    (after, _, rereads), (on_fewer, _, _) = (steps(readers, cursors, STEPS, STEPS + 1) for readers in (READERS, 96))
    assert after == on_fewer and len({*seen, *after}) == (STEPS + 1) * BATCH
    header = ["lanes", "reads of each row", "rows that a reader reads for a resume's first step", "rows of a shard"]
    print_table(header, [[lanes, reads / len(seen), rereads / READERS, float(lengths.mean())]])
