"""Keeps the ranks in step where each reads something of its own that may fail, run out, or be cut otherwise."""

import copy
from collections.abc import Iterator

from ..console import warn
from ..distributed.agreement import OtherRankFailed, begin_stage
from ..distributed.group import all_gather_object, all_reduce_numbers
from ..errors import UserError
from ..ranks import get_rank, get_world_size
from .batch import Batch, MicroBatch

FAILED, ENDED = -2, -1  # in place of a rank's count of micro-batches


class Lockstep:
    """It costs one small all-reduce a batch."""

    def __init__(self, max_bad_examples: int, is_training: bool) -> None:
        self.max_bad_examples, self.is_training = max_bad_examples, is_training
        self.bad: set[str] = set()  # the examples that have been left out so far
        self._given: MicroBatch | None = None  # by another rank, for one that has nothing

    def keep(self, batches: Iterator[Batch], fails_together: bool) -> Iterator[Batch]:
        """Gives batches until all ranks have run out. All have equally many micro-batches."""
        while True:
            try:
                batch = next(batches, None)
            except Exception:
                if fails_together:
                    self._tell(FAILED, 0)
                raise
            counts, left_out = self._tell(len(batch.parts) if batch else ENDED, len(batch.bad) if batch else 0)
            if FAILED in counts:
                raise OtherRankFailed("another process failed")
            if max(counts) == ENDED:
                return
            batch = batch or Batch([], 0)
            if left_out:
                batch.left_out = left_out
                self._count_bad(batch)
            if len(set(counts)) > 1 and max(counts):
                self._pad(batch, counts)
            yield batch

    def _tell(self, count: int, bad: int) -> tuple[list[int], int]:
        begin_stage()
        own = [count * (rank == get_rank()) for rank in range(get_world_size())]
        *counts, left_out = map(round, all_reduce_numbers([*own, bad]))
        return counts, left_out

    def _pad(self, batch: Batch, counts: list[int]) -> None:
        """In training the filler is of this very batch, so that it uses no parameter which the batch does not."""
        if min(counts) <= 0 and (self.is_training or not self._given):
            giver = counts.index(max(counts))
            self._given = all_gather_object(batch.parts[-1] if get_rank() == giver else None)[giver]
        filler = batch.parts[-1] if batch.parts else self._given
        assert filler
        missing = max(counts) - len(batch.parts)
        batch.parts += [copy.deepcopy(filler)._replace(is_padding=True) for _ in range(missing)]

    def _count_bad(self, batch: Batch) -> None:
        causes = {example.name: example.cause for theirs in all_gather_object(batch.bad) for example in theirs}
        new, room = [name for name in causes if name not in self.bad], max(0, self.max_bad_examples - len(self.bad))
        if len(new) > room:
            limit = f"data.max_bad_examples={self.max_bad_examples}"
            raise UserError(f"{new[room]} is one more than {limit} allows: {causes[new[room]]}")
        for name in new:
            self.bad.add(name)
            warn(f"{name} is left out: {causes[name]}")
