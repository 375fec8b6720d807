"""Training data that is read as it is needed, shuffled, and resumed exactly."""

import itertools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from torch.utils.data import ConcatDataset, Subset

from ..config import Config
from ..utils import UserError
from ..utils.seeds import derive_seed
from .loader import Endless
from .sources import load_rows, reading

Rows = list[dict[str, Any]]
Cursor = tuple[int, int, int]  # the epoch, the shards finished in it, and the rows read of the next one


class Stream(Endless):
    """data.path in blocks of data.shuffle_buffer rows, which `to_examples` turns into small datasets.

    A position is a block's start and the examples used of it, so there is no buffer to save or lose. Every process
    reads the same rows and takes its share of each batch, so the layout is free.
    """

    def __init__(self, config: Config, to_examples: Callable[[Rows], Any] = list) -> None:
        self.seed, self.data, self.to_examples = config.seed, config.data, to_examples
        self.source = load_rows(self.data.path, streaming=True)
        with reading(self.data.path):
            self.head: Rows = list(self._shard(0).take(self.data.shuffle_buffer))
        self.held_out = 0 if self.data.val_path else max(1, round(len(self.head) * self.data.val_fraction))

    def validation_rows(self) -> Rows:
        """data.val_path or, without it, the first rows of the stream, which training then skips."""
        return list(load_rows(self.data.val_path)) if self.data.val_path else self.head[: self.held_out]

    def draws(self, size: int, position: Any) -> Iterator[tuple[Any, np.ndarray, Any]]:
        """For each global batch: a dataset, the indices to take from it, and the position after it."""
        *cursor, used = position or (0, 0, 0, 0)
        pieces: list[Subset] = []
        missing = size
        for start, rows in self._blocks(*cursor):
            examples = self.to_examples(rows)
            order = np.random.RandomState(derive_seed(self.seed, "block", *start)).permutation(len(examples)).tolist()
            while taken := order[used : used + missing]:
                pieces.append(Subset(examples, taken))
                used, missing = used + len(taken), missing - len(taken)
                if not missing:
                    yield ConcatDataset(pieces), np.arange(size), [*start, used]
                    pieces, missing = [], size
            used = 0

    def _blocks(self, epoch: int, shard: int, row: int) -> Iterator[tuple[Cursor, Rows]]:
        while True:
            rows = self._rows(epoch, shard, row)
            while block := list(itertools.islice(rows, self.data.shuffle_buffer)):
                yield (epoch, shard, row), [example for example, _ in block]
                shard, row = block[-1][1]
            if (shard, row) == (0, 0):
                raise UserError(f"{self.data.path}: the stream has no rows to train on")
            epoch, shard, row = epoch + 1, 0, 0

    def _rows(self, epoch: int, first_shard: int, row: int) -> Iterator[tuple[dict[str, Any], tuple[int, int]]]:
        order = np.random.RandomState(derive_seed(self.seed, "shards", epoch)).permutation(self.source.num_shards)
        with reading(self.data.path):
            for place in range(first_shard, len(order)):
                skipped = row + (self.held_out if order[place] == 0 else 0)
                shard = self._shard(int(order[place]))
                for number, example in enumerate(shard.skip(skipped) if skipped else shard, row + 1):
                    yield example, (place, number)
                row = 0

    def _shard(self, index: int) -> Any:
        return self.source.shard(self.source.num_shards, index)
