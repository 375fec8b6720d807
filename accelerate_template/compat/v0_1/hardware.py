"""Puts a task on its devices, inside DistributedDataParallel where it is not sharded."""

from typing import Any

import torch
from accelerate import Accelerator, DistributedDataParallelKwargs
from torch import nn

from ...config.schema import Config
from ...data.seeds import set_seed
from ...distributed.accelerator import Layout, read_layout, start_accelerator
from ...distributed.fsdp import blocks, checkpoint_activations, make_mesh, shard
from ...task import Task

__all__ = ["blocks", "distribute", "set_up"]


def set_up(config: Config) -> Accelerator:
    accelerator = start_accelerator(config.train, config.distributed)
    accelerator.ddp_handler = DistributedDataParallelKwargs(
        find_unused_parameters=config.distributed.find_unused_parameters
    )
    set_seed(config.seed, config.train.deterministic, per_rank=False)
    return accelerator


def distribute(task: Task, ema: Any, accelerator: Accelerator, config: Config) -> nn.Module:
    """Returns the module to call in training. Calling the task itself would skip the gradient sync."""
    layout = read_layout(config.distributed)
    if layout.activation_checkpointing:
        checkpoint_activations(task)
    if layout.fsdp:
        for module in [task, ema.module] if ema else [task]:
            shard(module, make_mesh(accelerator.device, Layout()), Layout(fsdp=True))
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
    vars(task)["forward"] = lambda _: sum(weight.sum() for weight in task.parameters() if weight.requires_grad)
    model(torch.zeros(1)).backward()
    vars(task)["forward"] = forward
