"""The order of a stream in runs up to format 3, which they keep."""

import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np
from torch.utils.data import ConcatDataset, Subset

from ..data.datasets import Draw, Endless
from ..data.seeds import Seed, derive_seed
from ..errors import UserError
from .records import Record

Start = tuple[int, int, int]  # the epoch, the shards finished in it, and the rows read of the next one


class BlockOrder(Endless):
    """Every process reads all rows, in blocks that span files. A position is a block's start, and the examples used."""

    def __init__(self, stream: Any) -> None:
        self.stream, self.config, self.data = stream, stream.config, stream.data

    def draws(self, size: int, position: Any) -> Iterator[Draw]:
        *cursor, used = position or (0, 0, 0, 0)
        pieces: list[Subset] = []
        missing = size
        for start, examples in self._blocks(*cursor):
            generator = np.random.RandomState(derive_seed(self.config.seed, Seed.STREAM_BLOCK, *start))
            order = generator.permutation(len(examples)).tolist()
            while taken := order[used : used + missing]:
                pieces.append(Subset(examples, taken))
                used, missing = used + len(taken), missing - len(taken)
                if not missing:
                    yield Draw(ConcatDataset(pieces), np.arange(size), [*start, used])
                    pieces, missing = [], size
            used = 0

    def _blocks(self, epoch: int, shard: int, row: int) -> Iterator[tuple[Start, Any]]:
        while True:
            records, is_empty = self._records(epoch, shard, row), (shard, row) == (0, 0)
            while block := list(itertools.islice(records, self.data.shuffle_buffer)):
                examples = self.stream.to_examples(self.stream.as_rows(record for record, _ in block))
                yield (epoch, shard, row), examples
                (shard, row), is_empty = block[-1][1], is_empty and not len(examples)
            if is_empty:
                raise UserError(f"{self.data.path}: the stream has too little for one training example")
            epoch, shard, row = epoch + 1, 0, 0

    def _records(self, epoch: int, first_shard: int, row: int) -> Iterator[tuple[Record, tuple[int, int]]]:
        order = np.random.RandomState(derive_seed(self.config.seed, Seed.STREAM_SHARDS, epoch)).permutation(
            self.stream.source.shards
        )
        for place in range(first_shard, len(order)):
            skipped = row + self.stream.skipped[order[place]]
            for number, record in enumerate(
                itertools.islice(self.stream.source.shard(order[place]), skipped, None), row + 1
            ):
                if not self.stream.is_held_out(order[place], record):
                    yield record, (place, number)
            row = 0
