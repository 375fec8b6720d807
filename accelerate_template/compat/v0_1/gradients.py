"""Turns a global batch into the gradient of its mean loss, and says whether that is fit for an update."""

import math
from contextlib import nullcontext
from typing import Any, NamedTuple

import torch
from accelerate import Accelerator
from torch import nn

from ...config.schema import Config
from ...data.loader import Batch
from ...data.seeds import Seed, derive_seed, reseed
from ...distributed.ddp import Buffers, total_norm
from ...distributed.fsdp import is_fsdp
from ...distributed.group import all_reduce_numbers, broadcast_tensors
from ...log.console import warn
from ...step.gradients import NonFiniteGuard, local_gradients
from ...task import Task


class Outcome(NamedTuple):
    """What a step found, the same on every process."""

    sums: dict[str, tuple[float, float]]  # each metric's total and count
    grad_norm: float
    usable: bool
    stop: bool
    seconds: float  # the main process's clock


class Gradients(NonFiniteGuard):
    def __init__(self, model: nn.Module, task: Task, accelerator: Accelerator, config: Config) -> None:
        self.model, self.task, self.accelerator, self.config = model, task, accelerator, config
        self.parameters = [parameter for parameter in task.parameters() if parameter.requires_grad]
        self.frozen = [parameter for parameter in task.parameters() if not parameter.requires_grad]
        self.sharded, self.buffers = is_fsdp(task), Buffers(task)
        self.rank, self.world_size, self.device = (
            accelerator.process_index,
            accelerator.num_processes,
            accelerator.device,
        )
        self.has_warned = False
        super().__init__(accelerator.mixed_precision == "fp16", config.train.max_bad_steps)

    def compute(self, batch: Batch, step: int, stop: bool, seconds: float) -> Outcome:
        """Leaves the gradient in the parameters. The step's one collective also carries `stop` and the clock."""
        buffers = self.buffers.current()
        if self.sharded:
            broadcast_tensors(list(buffers.values()))  # DDP does this itself
        self.buffers.back_up(buffers)
        values = self._backward(batch, step)
        self._keep_frozen()

        gradients = local_gradients(self.parameters)
        norm = total_norm(gradients)
        shared = [norm.square() if self.sharded else norm if self.rank == 0 else 0, stop, seconds * (self.rank == 0)]
        *totals, norm_sum, stops, seconds = all_reduce_numbers([v for pair in values.values() for v in pair] + shared)
        sums = {name: (totals[2 * index], totals[2 * index + 1]) for index, name in enumerate(values)}

        # Only now is it known how many items, such as unmasked tokens, the loss is a mean of.
        loss, count = sums["loss"]
        factor = batch.size / (count or 1) / self.loss_scale
        grad_norm = (math.sqrt(norm_sum) if self.sharded else norm_sum) * factor
        finite = math.isfinite(loss) and math.isfinite(grad_norm)
        if not finite:
            self.buffers.roll_back()
        elif factor != 1 and gradients:
            torch._foreach_mul_(gradients, factor)
        self.update(finite, math.isfinite(loss), step)
        return Outcome(sums, grad_norm, finite and count > 0, stops > 0, seconds)

    def _backward(self, batch: Batch, step: int) -> dict[str, Any]:
        reseed(
            derive_seed(self.config.seed, Seed.FORWARD, step, self.rank), self.device
        )  # so no random state is stored
        for parameter in self.parameters:
            parameter.grad = None
        sums: dict[str, Any] = {}
        scale = self.loss_scale * self.world_size / batch.size  # DDP and FSDP divide by the world size
        for part in batch.parts:
            with nullcontext() if part is batch.parts[-1] else self.accelerator.no_sync(self.model):
                metrics = self.model(part.data)
                loss = metrics["loss"].total
                loss.backward(torch.full_like(loss, 0 if part.is_padding else scale))
            for name, (total, count) in metrics.items():
                total, count = (0, 0) if part.is_padding else (total.detach(), count)
                sums[name] = (sums[name][0] + total, sums[name][1] + count) if name in sums else (total, count)
        return sums

    def _keep_frozen(self) -> None:
        """DDP would not sum the gradient of a parameter that was frozen when it was built."""
        for parameter in self.frozen:
            if parameter.grad is not None and not self.has_warned:
                self.has_warned = True
                warn("this train.py is that of release 0.1, which never trains what was frozen at first: use today's")
            parameter.grad = None
