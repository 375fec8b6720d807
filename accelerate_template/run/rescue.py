"""Saves a run after a fault, if its state is still that of the last finished step."""

import json
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from ..data.batch import Batch
from ..data.datasets import Feed
from ..distributed.fsdp import local_part, reshard
from ..distributed.rendezvous import FAREWELL, Job, poll
from ..model.modules import edit_count, list_tensors, modules_with_extra_state, sum_of_bits
from ..model.serialize import pack
from ..store.checkpointer import Checkpointer
from .loop import Loop

GLANCE = 256  # numbers of each weight
OF_THE_TASK = ("task", "schedulers", "switches", "run/kept", "run/rollouts")  # the parts that its code can move


class Rescue:
    """Notes the state before it calls on the user's code, and after a fault looks whether it is still the same.

    Evaluations and rollouts are slow, and get a checksum. A step can afford only a `Glance` at the weights, so one
    with state of other kinds is saved only if its fault came while an example was read.
    """

    def __init__(self, loop: Loop, checkpointer: Checkpointer) -> None:
        self.loop, self.checkpointer, self.task, self.gradients = loop, checkpointer, loop.task, loop.gradients
        self.is_loading = False
        self._checksum: object = None
        self._glance = Glance()
        self._schedulers = [
            each for each in loop.state.parts["schedulers"].schedulers.values() if hasattr(each, "last_epoch")
        ]
        self._was_edited = False  # before the step's first pass, in what a pass may change too
        self._buffers: object = None
        self._link: dict[str, Any] = {}
        self._rates: list[Any] = []
        loop.scoring.on_begin = self._note_all

    def watch(self, batches: Iterator[Batch]) -> Iterator[Batch]:
        """Passes the batches on, and notes the state as each step finds it."""
        setup = self.loop.setup
        while True:
            self._checksum, self.is_loading = None, True
            if setup.rollouts and not len(setup.rollouts.examples):
                self._note_all()
            elif setup.loader.calls_task:
                self._note_weights()
            batch = next(batches, None)
            self._checksum, self.is_loading = None, False
            if batch is None:
                return
            self._note_weights()
            yield batch

    def before_first_pass(self) -> None:
        self._was_edited = self._buffers != self._buffer_stamp()

    def save(self, saved_step: int) -> bool:
        """Tells whether the last finished step is in a checkpoint now."""
        was_saved = self.checkpointer.is_last_one_saved()
        if was_saved and self.loop.progress.step == saved_step and (self.loop.batch or self.is_loading):
            return saved_step > 0
        return self._is_as_it_was() and self._write()

    def _note_all(self) -> None:
        self._checksum, self._link = self._take_checksum(), self.task.run_link.state_dict()

    def _note_weights(self) -> None:
        self._glance.take(list_tensors(self.task, "parameters"))
        self._buffers, self._link, self._was_edited = self._buffer_stamp(), self.task.run_link.state_dict(), False
        self._rates = self._own_rates()

    def _is_as_it_was(self) -> bool:
        loop, data = self.loop, self.loop.setup.loader.dataset
        if self.is_loading and not loop.setup.loader.calls_task:
            return True
        if self._checksum and (self.is_loading or loop.scoring.is_under_way):
            self.task.run_link.load_state_dict(self._link)
            return self._checksum == self._take_checksum()
        if not (self.is_loading or (loop.batch and not loop.results)):
            return False
        has_objects = loop.parts.extra or loop.state.kept.objects() or [*modules_with_extra_state(self.task)]
        if has_objects or (isinstance(data, Feed) and data.has_state) or not self._undo_pass():
            return False
        self.task.run_link.load_state_dict(self._link)
        reshard(self.task)
        weights = list_tensors(self.task, "parameters")
        is_finite = all(local_part(weight).isfinite().all() for weight in weights)
        return is_finite and self._glance.is_same(weights) and self._rates == self._own_rates()

    def _undo_pass(self) -> bool:
        """Takes back what a pass has done to the buffers and the gradients, and tells whether that was all."""
        has_begun = self.loop.batch is self.gradients.batch
        if has_begun:
            self.gradients.buffers.roll_back()
        for optimizer in self.loop.parts.optimizers if self.loop.batch else ():
            if optimizer.has_carried_into_step:
                return False
            optimizer.has_partial_gradients = False
            optimizer.zero_grad()
        return not self._was_edited if has_begun else self._buffers == self._buffer_stamp()

    def _buffer_stamp(self) -> object:
        buffers = list_tensors(self.task, "buffers")
        return buffers and (list(map(id, buffers)), edit_count(buffers))

    def _own_rates(self) -> list[Any]:
        """Our schedule sets the rates anew in each step, so only the task's own are state."""
        unscheduled = self.loop.parts.optimizers if self.loop.config.schedule.kind == "none" else ()
        rates = [group.get("lr") for optimizer in unscheduled for group in optimizer.param_groups]
        return rates + [scheduler.last_epoch for scheduler in self._schedulers]

    def _take_checksum(self) -> object:
        packed, tensors = pack(self.loop.state.state_dict([*OF_THE_TASK, *self.loop.parts.extra]))
        return json.dumps(packed), [int(sum_of_bits(tensor)) for tensor in tensors.values()], self._own_rates()

    def _write(self) -> bool:
        """The others may be stuck in a collective. Without FSDP one rank can save alone; with it, all must come."""
        job, is_sharded = Job.current, self.gradients.sharded
        is_first = not job or job.rank == 0
        if job and is_sharded:
            job.store.add("fault/ready", 1)
            if not poll(lambda: job.store.add("fault/ready", 0) == job.world_size, FAREWELL):
                return False
        elif job:
            is_first = job.store.add("fault/first", 1) == 1
        if is_first or is_sharded:
            self.checkpointer.save_after_fault(self.loop.progress.step, alone=not is_sharded)
        if job:  # whoever reports the fault ends all ranks, so that waits for the checkpoint
            job.store.set("fault/saved", "") if is_first else job.wait_for("fault/saved")
        return True


class Glance:
    """Sees if weights are replaced or changed in place. A change through `.data` shows only in their first numbers."""

    def __init__(self) -> None:
        self._addresses: list[int] = []
        self._starts: list[Tensor] = []  # views
        self._edits, self._numbers = 0, torch.zeros(0)

    def take(self, weights: list[Tensor]) -> None:
        if (addresses := _addresses_of(weights)) != self._addresses:
            parts = [local_part(weight.detach()) for weight in weights if weight.device == weights[0].device]
            self._addresses = addresses
            self._starts = [part.as_strided([min(GLANCE, part.numel())], [1]) for part in parts]
        self._edits, self._numbers = edit_count(weights), torch.cat(self._starts)

    def is_same(self, weights: list[Tensor]) -> bool:
        is_in_place = _addresses_of(weights) == self._addresses and edit_count(weights) == self._edits
        return is_in_place and torch.cat(self._starts).equal(self._numbers)


def _addresses_of(weights: list[Tensor]) -> list[int]:
    return [weight.data_ptr() or id(weight) for weight in weights]  # a sharded one has no address
