"""Training data that is read as it is needed, shuffled, and resumed exactly."""

import functools
import itertools
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import Any

import numpy as np

from ..config.schema import Config
from ..data.hold_out import digest_of, digests_of, held_out
from ..data.parts import own_source, split_source
from ..data.shards import Shards
from ..errors import UserError
from .block_order import BlockOrder
from .records import Record, Source
from .sources import load_rows, with_numbers

Rows = list[Any]


ROWS_AT_ONCE = 1000


class Stream(Shards):
    """data.path as `Shards`. `to_examples` turns some rows of one file into a small dataset."""

    def __init__(
        self,
        config: Config,
        to_examples: Callable[[Rows], Any] = list,
        records_with: Collection[str] = (),
        inputs_of: Callable[[Record], Any] | None = None,
    ) -> None:
        """Rows are dicts or, given the columns to expect in `records_with`, `Record`s.

        `inputs_of` tells a record's inputs, by which it is held out. By default those are all cells but the target.
        """
        self.config, self.data, self.to_examples, self.columns = config, config.data, to_examples, records_with
        self.inputs_of = inputs_of or self._all_but_the_target
        self.source = Source(split_source(config, "train"), records_with, streaming=True)
        super().__init__(range(self.source.shards), self._read, lambda found: found[0][found[1]])
        self.in_earlier_order = BlockOrder(self) if config.hold_out.is_legacy else None
        self.held_out = np.zeros(0, bool)  # of the first block
        self.skipped: Counter[int] = Counter()  # rows at the start of each shard
        self.held_places: set[tuple[int, int]] = set()  # other rows, by their shard and number
        self.held_inputs: set[int] = set()  # and rows anywhere, by their digest
        if not own_source(config, "val"):
            self._hold_out(self._first_block)

    @functools.cached_property
    def _first_block(self) -> list[tuple[int, Record]]:
        everything = ((index, record) for index in range(self.source.shards) for record in self.source.shard(index))
        if not (first := list(itertools.islice(everything, self.data.shuffle_buffer))):
            raise UserError(f"{self.data.path} is empty")
        return first

    @functools.cached_property
    def head(self) -> Rows:
        """The first data.shuffle_buffer rows."""
        return self.as_rows(record for _, record in self._first_block)

    def _hold_out(self, first: list[tuple[int, Record]]) -> None:
        """Only the first block is held out from. Of plain text, that is one unbroken stretch."""
        hold_out, shards = self.config.hold_out, [shard for shard, _ in first]
        if hold_out.obstacle:
            raise UserError(hold_out.obstacle)
        if hold_out.is_legacy or self.source.kind == "text":
            rows = shards.count(0) if shards.count(0) >= 10 else len(shards)  # a first file may be a mere title
            self.held_out = np.arange(len(first)) < max(1, round(rows * hold_out.fraction))
            self.skipped = Counter(itertools.compress(shards, self.held_out))
            return
        digests = digests_of([self.inputs_of(record) for _, record in first])
        self.held_out = held_out(hold_out, digests, str(self.data.path), follows_rows=False)
        if hold_out.by == "inputs":
            self.held_inputs = set(digests[self.held_out].tolist())
        else:
            self.held_places = {(shard, record.number) for shard, record in itertools.compress(first, self.held_out)}

    def is_held_out(self, shard: int, record: Record) -> bool:
        if self.held_inputs:
            return digest_of(self.inputs_of(record)) in self.held_inputs
        return (shard, record.number) in self.held_places

    def _all_but_the_target(self, record: Record) -> list[Any]:
        columns = sorted(filter(None, map(record.name_of, self.columns))) or sorted(record.cells)
        return [record.cells[name] for name in columns if name != self.data.target]

    def validation_rows(self) -> Rows:
        """The validation data or, without any, rows of the first block, which training then skips."""
        if not (path := own_source(self.config, "val")):
            return list(itertools.compress(self.head, self.held_out))
        return list(Source(path, self.columns) if self.columns else load_rows(path))

    def _read(self, shard: int) -> Iterator[tuple[Any, int]]:
        """Gives each example as a small dataset and an index, so that only the reader who needs it fetches it."""
        records = itertools.islice(self.source.shard(shard), self.skipped[shard], None)
        kept = (record for record in records if not self.is_held_out(shard, record))
        while block := list(itertools.islice(kept, min(ROWS_AT_ONCE, self.data.shuffle_buffer))):
            examples = self.to_examples(self.as_rows(block))
            yield from zip(itertools.repeat(examples), range(len(examples)))

    def place(self, number: int) -> object:
        return self.source.files[number] if len(self.source.files) == len(self.shards) else None

    def as_rows(self, records: Iterable[Record]) -> Rows:
        if self.columns:
            return list(records)
        rows = [record.cells for record in records]
        if self.source.kind == "images":
            from datasets import Image

            return [row | {"image": Image().decode_example({"path": row["image"], "bytes": None})} for row in rows]
        return with_numbers(rows) if self.source.kind == "csv" else rows
