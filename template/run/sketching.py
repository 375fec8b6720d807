"""A task without weights and one of its micro-batches, for plan.py to measure."""

import math
from typing import Any, NamedTuple

import torch

from ..config import Config
from ..task import Task, build_task
from ..training.launcher import Layout, read_layout
from ..training.loaders import open_splits, training_loader
from ..training.modes import begin_training
from ..training.recomputing import recompute_blocks
from ..training.sharding import make_mesh, shard
from ..utils.paging import without_weights

CPU = torch.device("cpu")


class Sketch(NamedTuple):
    task: Task
    inputs: Any
    examples: int  # in it
    accumulates: bool
    layout: Layout

    def mesh(self) -> Any:
        """Needs a process group."""
        return make_mesh(CPU, self.layout.replicas) if self.layout.fsdp else None

    def place(self, mesh: Any, precision: torch.dtype | None) -> None:
        if self.layout.recomputes:
            recompute_blocks(self.task)
        if mesh:
            shard(self.task, mesh, self.layout, precision)


def sketch_task(config: Config, processes: int) -> Sketch:
    layout, own = read_layout(config.distributed, processes), math.ceil(config.train.batch_size / processes)
    examples = min(own, config.train.micro_batch_size or own)
    with without_weights():
        task = build_task(config)
    begin_training(task)
    train = config.train.model_copy(update={"batch_size": examples, "epochs": None})
    loader, _ = training_loader(
        task, open_splits(task, ["train"], config.seed).datasets["train"], train, config.data, config.seed, CPU
    )
    return Sketch(task, next(loader.load(CPU)).parts[0].data, examples, examples < own, layout)
