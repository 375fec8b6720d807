"""Puts a task on its devices: precision, copies or shards, activation checkpointing and compilation."""

import os
from typing import Any

import torch
from accelerate import Accelerator
from torch import nn

from ..config.schema import Distributed, Train
from ..task import Task
from ..utils import UserError, default_dtype, init_distributed, is_distributed
from ..utils.shards import is_sharded
from ..utils.weights import named_tensors
from .recomputing import recompute_in_backward
from .replicas import take_from_main


def build_accelerator(train: Train, distributed: Distributed) -> Accelerator:
    precision = {"fp32": "no"}.get(train.precision, train.precision)
    if precision == "auto" and (precision := os.environ.get("ACCELERATE_MIXED_PRECISION", "no")) == "no":
        precision = {torch.bfloat16: "bf16", torch.float16: "fp16"}.get(default_dtype(), "no")
    # Accelerate's FSDP plugin quietly gives DDP on a CPU, so `prepare_model` shards on every device instead.
    os.environ.pop("ACCELERATE_USE_FSDP", None)
    accelerator = init_distributed(distributed.timeout, mixed_precision=precision)
    accelerator.native_amp = precision != "no"  # Accelerate leaves fp16 off on a CPU
    if accelerator.device.type == "cuda":
        torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = train.tf32
    return accelerator


def prepare_model(task: Task, accelerator: Accelerator, settings: Distributed, compile: bool = False) -> Any:
    """Shards the task, or makes all processes' copies of it equal. Returns what to call in training."""
    if wants_recomputing(settings):
        for block in blocks(task) or [task.model]:
            recompute_in_backward(block)
    if wants_fsdp(settings):
        shard(task, accelerator, settings.find_unused_parameters)
    elif is_distributed():
        for tensor in named_tensors(task).values():
            take_from_main([tensor])
    return torch.compile(task) if compile else task


def wants_recomputing(settings: Distributed) -> bool:
    return settings.activation_checkpointing or os.environ.get("FSDP_ACTIVATION_CHECKPOINTING") == "true"


def wants_fsdp(settings: Distributed) -> bool:
    return is_distributed() and (settings.fsdp or "FSDP_VERSION" in os.environ)


def is_fsdp(task: nn.Module) -> bool:
    return is_sharded(next(task.parameters()))


def blocks(task: nn.Module) -> list[nn.Module]:
    """The layers of a deep model, which are the items of its outermost ModuleLists."""
    if isinstance(task, nn.ModuleList) and not any(isinstance(item, nn.ModuleList) for item in task):
        return [item for item in task if next(item.parameters(), None) is not None]
    return [block for child in task.children() for block in blocks(child)]


def shard(task: nn.Module, accelerator: Accelerator, has_unused: bool = False) -> None:
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard, register_fsdp_forward_method

    mesh = init_device_mesh(accelerator.device.type, (accelerator.num_processes,))
    for name, parameter in task.named_parameters():
        if parameter.ndim == 0:
            raise UserError(f"FSDP cannot shard {name}, which has no dimension: give it the shape (1,)")
        parameter.data = parameter.data.contiguous()
    for module in [*blocks(task), task]:
        unit: Any = fully_shard(module, mesh=mesh, reshard_after_forward=True)
    if has_unused:
        unit.set_reduce_scatter_unused_params(True)
    register_fsdp_forward_method(task, "evaluate")
    for module in task.modules():
        if next(module.parameters(recurse=False), None) is not None:
            module.register_forward_pre_hook(_require_whole_weights)


def _require_whole_weights(module: nn.Module, _: Any) -> None:
    if any(map(is_sharded, module.parameters(recurse=False))):
        raise UserError(
            f"a {type(module).__name__} was called outside the task's forward and evaluate, such as from the "
            "training data or a step's hook. Under FSDP its weights are whole only in those two: train without FSDP"
        )
