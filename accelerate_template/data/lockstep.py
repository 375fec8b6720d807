"""Keeps the ranks in step where each reads something of its own that may fail, run out, or be cut otherwise."""

import copy
from collections.abc import Iterator

from ..console import warn
from ..distributed.agreement import OtherRankFailed, begin_stage
from ..distributed.group import all_gather_object, all_reduce_numbers
from ..errors import UserError
from ..ranks import get_rank, get_world_size, is_distributed
from .batch import Batch, MicroBatch

FAILED, ENDED = -2, -1  # in place of a rank's count of micro-batches


class Lockstep:
    """It costs one small all-reduce a batch."""

    def __init__(self, max_bad_examples: int) -> None:
        self.max_bad_examples = max_bad_examples
        self.bad: set[str] = set()  # the examples that have been left out so far
        self._filler: MicroBatch | None = None

    def keep(self, batches: Iterator[Batch], pads: bool, fails_together: bool) -> Iterator[Batch]:
        """Gives batches until all ranks have run out. With `pads`, all have equally many micro-batches."""
        while True:
            try:
                batch = next(batches, None)
            except Exception:
                if fails_together:
                    self._tell(FAILED, 0)
                raise
            if pads and is_distributed() and batch and batch.parts and not self._filler:
                self._filler = copy.deepcopy(batch.parts[-1])._replace(is_padding=True)  # `forward` may change it
            counts, left_out, have_filler = self._tell(
                len(batch.parts) if batch else ENDED, len(batch.bad) if batch else 0
            )
            if FAILED in counts:
                raise OtherRankFailed("another process failed")
            if max(counts) == ENDED:
                return
            batch = batch or Batch([], 0)
            if left_out:
                batch.left_out = left_out
                self._count_bad(batch)
            if len(set(counts)) > 1:
                self._pad(batch, counts, have_filler)
            yield batch

    def _tell(self, count: int, bad: int) -> tuple[list[int], int, int]:
        begin_stage()
        own = [count * (rank == get_rank()) for rank in range(get_world_size())]
        *counts, left_out, have_filler = map(round, all_reduce_numbers([*own, bad, self._filler is not None]))
        return counts, left_out, have_filler

    def _pad(self, batch: Batch, counts: list[int], have_filler: int) -> None:
        if have_filler < len(counts):
            giver = counts.index(max(counts))
            given = all_gather_object(self._filler if get_rank() == giver else None)[giver]
            self._filler = self._filler or given
        assert self._filler
        batch.parts += [copy.deepcopy(self._filler) for _ in range(max(counts) - len(batch.parts))]

    def _count_bad(self, batch: Batch) -> None:
        causes = {example.name: example.cause for theirs in all_gather_object(batch.bad) for example in theirs}
        new, room = [name for name in causes if name not in self.bad], max(0, self.max_bad_examples - len(self.bad))
        if len(new) > room:
            limit = f"data.max_bad_examples={self.max_bad_examples}"
            raise UserError(f"{new[room]} is one more than {limit} allows: {causes[new[room]]}")
        for name in new:
            self.bad.add(name)
            warn(f"{name} is left out: {causes[name]}")
