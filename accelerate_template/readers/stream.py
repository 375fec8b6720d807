"""Training data that is read as it is needed, shuffled, and resumed exactly."""

import itertools
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import Any

import numpy as np
from torch.utils.data import ConcatDataset, Subset

from ..config.schema import Config
from ..data.datasets import Draw, Endless
from ..data.hold_out import digest_of, digests_of, held_out
from ..data.parts import own_source, split_source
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
        everything = ((index, record) for index in range(self.source.shards) for record in self.source.shard(index))
        first = list(itertools.islice(everything, self.data.shuffle_buffer))
        if not first:
            raise UserError(f"{self.data.path} is empty")
        self.head, self.held_out = self._as_rows(record for _, record in first), np.zeros(len(first), bool)
        self.skipped: Counter[int] = Counter()  # rows at the start of each shard
        self.held_places: set[tuple[int, int]] = set()  # other rows, by their shard and number
        self.held_inputs: set[int] = set()  # and rows anywhere, by their digest
        if not own_source(config, "val"):
            self._hold_out(first)

    def _hold_out(self, first: list[tuple[int, Record]]) -> None:
        """Only the first block is held out from. Of plain text, that is one unbroken stretch."""
        hold_out, shards = self.config.hold_out, [shard for shard, _ in first]
        if hold_out.obstacle:
            raise UserError(hold_out.obstacle)
        if hold_out.is_legacy or self.source.kind == "text":
            rows = shards.count(0) if shards.count(0) >= 10 else len(shards)  # a first file may be a mere title
            self.held_out[: max(1, round(rows * hold_out.fraction))] = True
            self.skipped = Counter(itertools.compress(shards, self.held_out))
            return
        digests = digests_of([self.inputs_of(record) for _, record in first])
        self.held_out = held_out(hold_out, digests, str(self.data.path), follows_rows=False)
        if hold_out.by == "inputs":
            self.held_inputs = set(digests[self.held_out].tolist())
        else:
            self.held_places = {(shard, record.number) for shard, record in itertools.compress(first, self.held_out)}

    def _is_held_out(self, shard: int, record: Record) -> bool:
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
                if not self._is_held_out(order[place], record):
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
