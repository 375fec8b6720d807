"""Saves a run after a fault, if its state is still that of the last finished step."""

from collections.abc import Iterator

from ..data.datasets import Feed
from ..data.loader import Batch
from ..distributed.fsdp import local_part
from ..distributed.rendezvous import FAREWELL, Job, poll
from ..model.modules import edit_count, list_tensors, modules_with_extra_state
from ..store.checkpointer import Checkpointer
from ..task import overrides
from .loop import Loop


class Rescue:
    """That is so in an evaluation. In a step's first pass it can be made so, if only buffers have moved."""

    def __init__(self, loop: Loop, checkpointer: Checkpointer) -> None:
        self.loop, self.checkpointer, self.task, self.gradients = loop, checkpointer, loop.task, loop.gradients
        self._before_step: object = None
        self._was_edited = False

    def watch(self, batches: Iterator[Batch]) -> Iterator[Batch]:
        """Passes the batches on, and notes the state as each step finds it."""
        has_hook = overrides(self.task, "before_step")
        for batch in batches:
            self._before_step = self._traces_of_edits() if has_hook else None
            yield batch

    def before_first_pass(self) -> None:
        self._was_edited = self._before_step is not None and self._before_step != self._traces_of_edits()

    def save(self, saved_step: int) -> bool:
        """Tells whether the last finished step is in a checkpoint now."""
        loop = self.loop
        is_in_first_pass = loop.batch is self.gradients.batch and not loop.results
        if loop.scoring.is_under_way:
            return self._write()
        if not (is_in_first_pass and self._undo_step()):
            return False
        return saved_step > 0 if loop.progress.step == saved_step else self._write()

    def _undo_step(self) -> bool:
        """Takes back a step that has not updated anything, unless it may have moved state that we cannot restore."""
        loader = self.loop.setup.loader
        has_moved_data = isinstance(loader.dataset, Feed) and loader.dataset.has_state
        has_lost_order = loader.settings.has_own_order and len(loader.order.drawn) > 1
        has_other_state = self.loop.parts.extra or any(True for _ in modules_with_extra_state(self.task))
        if has_moved_data or has_lost_order or has_other_state or self._was_edited:
            return False
        self.task.zero_grad()
        self.gradients.buffers.roll_back()
        return all(local_part(parameter).isfinite().all() for parameter in self.task.parameters())

    def _traces_of_edits(self) -> object:
        """Returns something that differs once `before_step` has changed any state that a checkpoint holds."""
        tensors = [*list_tensors(self.task, "parameters"), *list_tensors(self.task, "buffers")]
        unscheduled = self.loop.parts.optimizers if self.loop.config.schedule.kind == "none" else []
        rates = [group.get("lr") for optimizer in unscheduled for group in optimizer.param_groups]
        return list(map(id, tensors)), edit_count(tensors), rates, dict(self.task.run_link.logged)

    def _write(self) -> bool:
        """The others may be stuck in a collective. Without FSDP one rank can save alone; with it, all must come."""
        step, job = self.loop.progress.step, Job.current
        is_first = not job or job.rank == 0
        if job and self.gradients.sharded:
            job.store.add("fault/ready", 1)
            if not poll(lambda: job.store.add("fault/ready", 0) == job.world_size, FAREWELL):
                return False
        elif job and job.rank and self.loop.parts.ema and self.gradients.buffers.current():
            # This rank's average of BatchNorm's statistics is its own, and only that of rank 0 counts.
            if not poll(lambda: job.store.add("fault/first", 0) > 0, FAREWELL):
                return False
        elif job:
            is_first = job.store.add("fault/first", 1) == 1
        if is_first or self.gradients.sharded:
            self.checkpointer.save_after_fault(step, alone=not self.gradients.sharded)
        if job:  # whoever reports the fault ends all ranks, so that waits for the checkpoint
            job.store.set("fault/saved", "") if is_first else job.wait_for("fault/saved")
        return True
