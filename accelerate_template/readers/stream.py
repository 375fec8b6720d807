"""Training data that is read as it is needed, shuffled, and resumed exactly."""

import itertools
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import Any

import numpy as np
from torch.utils.data import ConcatDataset, Subset

from ..config.schema import Config
from ..data.datasets import Draw, Endless
from ..data.hold_out import split_source
from ..data.seeds import Seed, derive_seed
from ..errors import UserError
from .records import Record, Source
from .sources import load_rows, with_numbers

Rows = list[Any]
Cursor = tuple[int, int, int]  # the epoch, the shards finished in it, and the rows read of the next one


class Stream(Endless):
    """data.path in blocks of data.shuffle_buffer rows, which `to_examples` turns into small datasets.

    A position is a block's start and the examples used of it, so there is no buffer to save or lose. Every process
    reads the same rows and takes its share of each batch, so any number of them trains the same.
    """

    def __init__(
        self, config: Config, to_examples: Callable[[Rows], Any] = list, records_with: Collection[str] = ()
    ) -> None:
        """Rows are dicts or, given the columns to expect in `records_with`, `Record`s."""
        self.config, self.data, self.to_examples, self.columns = config, config.data, to_examples, records_with
        self.source = Source(self.data.path, records_with, streaming=True)
        everything = ((index, record) for index in range(self.source.shards) for record in self.source.shard(index))
        first = list(itertools.islice(everything, self.data.shuffle_buffer))
        if not first:
            raise UserError(f"{self.data.path} is empty")
        self.head, shards = self._as_rows(record for _, record in first), [index for index, _ in first]
        rows = shards.count(0) if shards.count(0) >= 10 else len(shards)  # a first file may be a mere title
        self.held_out = 0 if self.data.val_path else max(1, round(rows * self.data.val_fraction))
        self.skipped = Counter(shards[: self.held_out])

    def validation_rows(self) -> Rows:
        """data.val_path or, without it, the first rows of the stream, which training then skips."""
        if not self.data.val_path:
            return self.head[: self.held_out]
        path = split_source(self.config, "val")
        return list(Source(path, self.columns) if self.columns else load_rows(path))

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

    def _blocks(self, epoch: int, shard: int, row: int) -> Iterator[tuple[Cursor, Any]]:
        while True:
            records, is_empty = self._records(epoch, shard, row), (shard, row) == (0, 0)
            while block := list(itertools.islice(records, self.data.shuffle_buffer)):
                examples = self.to_examples(self._as_rows(record for record, _ in block))
                yield (epoch, shard, row), examples
                (shard, row), is_empty = block[-1][1], is_empty and not len(examples)
            if is_empty:
                raise UserError(f"{self.data.path}: the stream has too little for one training example")
            epoch, shard, row = epoch + 1, 0, 0

    def _records(self, epoch: int, first_shard: int, row: int) -> Iterator[tuple[Record, tuple[int, int]]]:
        order = np.random.RandomState(derive_seed(self.config.seed, Seed.STREAM_SHARDS, epoch)).permutation(
            self.source.shards
        )
        for place in range(first_shard, len(order)):
            skipped = row + self.skipped[order[place]]
            for number, record in enumerate(itertools.islice(self.source.shard(order[place]), skipped, None), row + 1):
                yield record, (place, number)
            row = 0

    def _as_rows(self, records: Iterable[Record]) -> Rows:
        if self.columns:
            return list(records)
        rows = [record.cells for record in records]
        if self.source.kind == "images":
            from datasets import Image

            return [row | {"image": Image().decode_example({"path": row["image"], "bytes": None})} for row in rows]
        return with_numbers(rows) if self.source.kind == "csv" else rows
