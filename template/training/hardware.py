"""Puts a task on its devices: precision, DDP or FSDP, activation checkpointing and compilation."""

import functools
import os
from typing import Any

import torch
import torch.distributed as dist
from accelerate import Accelerator, DistributedDataParallelKwargs
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from ..config import Config
from ..task import Task
from ..utils import EMA, default_dtype, init_distributed, is_distributed, set_seed
from ..utils.shards import is_sharded


def set_up(config: Config) -> Accelerator:
    precision = {"fp32": "no"}.get(config.train.precision, config.train.precision)
    if precision == "auto" and (precision := os.environ.get("ACCELERATE_MIXED_PRECISION", "no")) == "no":
        precision = {torch.bfloat16: "bf16", torch.float16: "fp16"}.get(default_dtype(), "no")
    # Accelerate's FSDP plugin quietly gives DDP on a CPU, so `distribute` shards on every device instead.
    os.environ.pop("ACCELERATE_USE_FSDP", None)
    ddp = DistributedDataParallelKwargs(find_unused_parameters=config.distributed.find_unused_parameters)
    accelerator = init_distributed(config.distributed.timeout, mixed_precision=precision, kwargs_handlers=[ddp])
    accelerator.native_amp = precision != "no"  # Accelerate leaves fp16 off on a CPU
    if accelerator.device.type == "cuda":
        torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = config.train.tf32
    set_seed(config.seed, config.train.deterministic, per_rank=False)
    return accelerator


def distribute(task: Task, ema: EMA | None, accelerator: Accelerator, config: Config) -> nn.Module:
    """Returns the module to call in training. Calling the task itself would skip the gradient sync."""
    if config.distributed.activation_checkpointing or os.environ.get("FSDP_ACTIVATION_CHECKPOINTING") == "true":
        for block in blocks(task) or [task.model]:
            block.forward = functools.partial(checkpoint, block.forward, use_reentrant=False)
    if is_distributed() and (config.distributed.fsdp or "FSDP_VERSION" in os.environ):
        for module in [task, ema.module] if ema else [task]:
            _shard(module, accelerator)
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


def blocks(task: nn.Module) -> list[nn.Module]:
    """The layers of a deep model, which are the items of its outermost ModuleLists."""
    if isinstance(task, nn.ModuleList) and not any(isinstance(item, nn.ModuleList) for item in task):
        return [item for item in task if next(item.parameters(), None) is not None]
    return [block for child in task.children() for block in blocks(child)]


def _shard(task: nn.Module, accelerator: Accelerator) -> None:
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard, register_fsdp_forward_method

    mesh = init_device_mesh(accelerator.device.type, (accelerator.num_processes,))
    for parameter in task.parameters():
        parameter.data = parameter.data.contiguous()
    for module in [*blocks(task), task]:
        fully_shard(module, mesh=mesh, reshard_after_forward=True)
    register_fsdp_forward_method(task, "evaluate")


def is_fsdp(task: nn.Module) -> bool:
    return is_sharded(next(task.parameters()))


def saved_buffers(task: nn.Module) -> list[Tensor]:
    """Buffers that training may change, such as BatchNorm's statistics."""
    saved = task.state_dict().keys()
    return [buffer for name, buffer in task.named_buffers() if name in saved]


def share_buffers(buffers: list[Tensor]) -> None:
    """Gives every process the main one's buffers."""
    if buffers and is_distributed():
        dist._broadcast_coalesced(dist.group.WORLD, buffers, 1 << 28, 0)  # type: ignore[arg-type]
