"""Puts a task on its devices, inside DistributedDataParallel where it is not sharded."""

from typing import Any

import torch
from accelerate import Accelerator, DistributedDataParallelKwargs
from torch import Tensor, nn

from ..config import Config
from ..task import Task
from ..training.launcher import Layout, read_layout
from ..training.layout import start_accelerator
from ..training.recomputing import recompute_blocks
from ..training.replicas import Buffers
from ..training.replicas import take_from_main as share_buffers
from ..training.sharding import blocks, is_fsdp, make_mesh, shard
from ..utils import EMA, set_seed

__all__ = ["blocks", "distribute", "is_fsdp", "saved_buffers", "set_up", "share_buffers"]


def set_up(config: Config) -> Accelerator:
    accelerator = start_accelerator(config.train, config.distributed)
    accelerator.ddp_handler = DistributedDataParallelKwargs(
        find_unused_parameters=config.distributed.find_unused_parameters
    )
    set_seed(config.seed, config.train.deterministic, per_rank=False)
    return accelerator


def distribute(task: Task, ema: EMA | None, accelerator: Accelerator, config: Config) -> nn.Module:
    """Returns the module to call in training. Calling the task itself would skip the gradient sync."""
    layout = read_layout(config.distributed)
    if layout.recomputes:
        recompute_blocks(task)
    if layout.fsdp:
        for module in [task, ema.module] if ema else [task]:
            shard(module, make_mesh(accelerator.device, 1), Layout(fsdp=True))
        if accelerator.native_amp:
            vars(task)["forward"] = accelerator.autocast()(task.forward)
        model: Any = task
    else:
        if ema:
            ema.to(accelerator.device)
        model = accelerator.prepare(task)
        if accelerator.num_processes > 2:
            _settle_buckets(model, task)
    return torch.compile(model) if config.train.compile else model  # type: ignore[return-value]


def _settle_buckets(model: nn.Module, task: Task) -> None:
    """DDP regroups gradients after its first pass, which changes how three or more add up. So that pass is a dummy."""
    forward = task.forward
    vars(task)["forward"] = lambda _: sum(each.sum() for each in task.parameters() if each.requires_grad)
    model(torch.zeros(1)).backward()
    vars(task)["forward"] = forward


def saved_buffers(task: nn.Module) -> list[Tensor]:
    return list(Buffers(task).current().values())
