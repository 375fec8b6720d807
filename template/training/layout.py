"""The Accelerator of a run: its device, its precision, and compilation."""

import os
from typing import Any

import torch
from accelerate import Accelerator
from torch import nn

from ..config.schema import Distributed, Train
from ..utils import default_dtype, init_distributed, warn
from .launcher import refuse_what_is_not_obeyed


def build_accelerator(train: Train, distributed: Distributed) -> Accelerator:
    refuse_what_is_not_obeyed()
    return start_accelerator(train, distributed)


def start_accelerator(train: Train, distributed: Distributed) -> Accelerator:
    launched = os.environ.get("ACCELERATE_MIXED_PRECISION", "no")
    precision = {"fp32": "no", "auto": launched}.get(train.precision, train.precision)
    if train.precision == "auto" and launched == "no":
        precision = {torch.bfloat16: "bf16", torch.float16: "fp16"}.get(default_dtype(), "no")
    # On a CPU, Accelerate's FSDP plugin quietly gives DDP and its mesh raises, so we shard on every device ourselves.
    os.environ.pop("ACCELERATE_USE_FSDP", None)
    os.environ.pop("ACCELERATE_USE_PARALLELISM_CONFIG", None)
    accelerator = init_distributed(distributed.timeout, mixed_precision=precision)
    accelerator.native_amp = precision != "no"  # Accelerate leaves fp16 off on a CPU
    if accelerator.device.type == "cuda":
        torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = train.tf32
    if launched not in ("no", precision):
        warn(f"train.precision={train.precision} overrides the Accelerate config's mixed_precision: {launched}")
    return accelerator


def compile_if_asked(task: nn.Module, accelerator: Accelerator, is_asked: bool) -> Any:
    """By train.compile, or by the Accelerate config's dynamo_config."""
    dynamo = accelerator.state.dynamo_plugin
    if dynamo.backend.value != "NO":
        return torch.compile(task, **dynamo.to_kwargs())
    return torch.compile(task) if is_asked else task
