"""Builds a task and puts it on its devices, so that under FSDP no process ever holds a large model whole."""

import ctypes
import io
from collections.abc import Callable
from contextlib import redirect_stdout
from typing import TypeVar

import torch
from accelerate import Accelerator

from ..config.schema import Distributed
from ..task import Task
from ..utils import get_world_size
from ..utils.console import note
from ..utils.paging import MustBeInStep, Pager
from ..utils.rendezvous import main_first, wait_for_all
from ..utils.weights import named_tensors
from .launcher import read_layout
from .modes import begin_training
from .recomputing import recompute_blocks
from .replicas import take_from_main
from .sharding import make_mesh, shard

T = TypeVar("T")
HALF = {"bf16": torch.bfloat16, "fp16": torch.float16}
M_MMAP_THRESHOLD = -3


class Placement:
    def __init__(self, build: Callable[[], Task], accelerator: Accelerator, settings: Distributed) -> None:
        """The main process builds first, so that data is prepared once."""
        self.layout, self.device = read_layout(settings), accelerator.device
        self.precision = HALF.get(accelerator.mixed_precision)
        self.pager = Pager(get_world_size() // self.layout.replicas, self.device)
        if not (self.layout.fsdp and self.layout.starts_sharded):
            self.task = main_first(build)
        elif tried := main_first(lambda: self._alone(build)):
            self.task = tried[0]
        else:  # it is large, so all begin again, together
            self.pager.in_use.clear()
            _return_freed_memory()
            with redirect_stdout(io.StringIO()), self.pager.watching(is_in_step=True):
                self.task = build()
        self.is_whole = not (self.pager.away or any(each.is_meta for each in self.task.parameters()))
        if not self.is_whole:
            _return_freed_memory()

    def main_first(self, work: Callable[[], T]) -> T:
        """For work before `place` that seldom needs the weights, such as opening the data."""
        if not self.is_whole and (tried := main_first(lambda: self._alone(work))):
            return tried[0]
        if not self.is_whole:
            note("the task uses its weights to open its data, so each process holds them whole until then")
            self.pager.fill(self.task.parameters(), whole=True)
            self.pager.fill_the_rest()
            self.is_whole = True
        return main_first(work)

    def place(self, with_weights: Callable[[], None]) -> None:
        """`with_weights` runs before sharding if it can, as it may give lazy modules their shapes."""
        task, layout = self.task, self.layout
        if self.is_whole:
            begin_training(task.to(self.device))
            with_weights()
            wait_for_all()
        if layout.recomputes:
            recompute_blocks(task)
        if layout.fsdp:
            shard(task, make_mesh(self.device, layout.replicas), layout, self.precision, self.pager.fill)
        for tensor in named_tensors(task).values() if not layout.fsdp else ():
            take_from_main([tensor])
        if not self.is_whole:
            self.pager.fill_the_rest()  # such as a model that the task keeps outside its modules
            begin_training(task)
            with_weights()

    def _alone(self, work: Callable[[], T]) -> list[T]:
        """The result, or nothing if the work needs the other processes."""
        try:
            with self.pager.watching(is_in_step=False):
                return [work()]
        except MustBeInStep:
            return []


def _return_freed_memory() -> None:
    """glibc would keep freed blocks of up to 32 MB, and so much of what passes through a process."""
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        mallopt(M_MMAP_THRESHOLD, 1 << 20)
