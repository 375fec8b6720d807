"""Turns a global batch into the gradient of its mean loss, and says whether that is fit for an update."""

import math
from contextlib import nullcontext
from typing import Any, NamedTuple

import torch
from accelerate import Accelerator
from torch import nn

from ..config import Config
from ..data.batches import Batch
from ..run.console import warn
from ..task import Task
from ..utils import RunError
from ..utils.gradients import local_gradients, total_norm
from ..utils.processes import sum_over_processes
from ..utils.seeds import derive_seed, reseed
from .hardware import is_fsdp, saved_buffers, share_buffers

FIRST_SCALE, GROWTH_INTERVAL = 65536.0, 2000  # as in torch's GradScaler


class Outcome(NamedTuple):
    """What a step found, the same on every process."""

    sums: dict[str, tuple[float, float]]  # each metric's total and count
    grad_norm: float
    usable: bool
    stop: bool
    seconds: float  # the main process's clock


class Gradients:
    def __init__(self, model: nn.Module, task: Task, accelerator: Accelerator, config: Config) -> None:
        self.model, self.task, self.accelerator, self.config = model, task, accelerator, config
        self.parameters = [parameter for parameter in task.parameters() if parameter.requires_grad]
        self.sharded, self.has_buffers = is_fsdp(task), bool(saved_buffers(task))
        self.rank, self.world_size = accelerator.process_index, accelerator.num_processes
        self.device, self.fp16 = accelerator.device, accelerator.mixed_precision == "fp16"
        self.loss_scale = FIRST_SCALE if self.fp16 else 1.0
        self.good_steps = self.bad_steps = 0  # in a row

    def compute(self, batch: Batch, step: int, stop: bool, seconds: float) -> Outcome:
        """Leaves the gradient in the parameters. The step's one collective also carries `stop` and the clock."""
        buffers = saved_buffers(self.task) if self.has_buffers else []
        if self.sharded:
            share_buffers(buffers)  # DDP does this itself
        before = [buffer.clone() for buffer in buffers]
        values = self._backward(batch, step)

        gradients = local_gradients(self.parameters)
        norm = total_norm(gradients)
        shared = [norm.square() if self.sharded else norm if self.rank == 0 else 0, stop, seconds * (self.rank == 0)]
        *totals, norm_sum, stops, seconds = sum_over_processes([v for pair in values.values() for v in pair] + shared)
        sums = {name: (totals[2 * index], totals[2 * index + 1]) for index, name in enumerate(values)}

        # Only now is it known how many items, such as unmasked tokens, the loss is a mean of.
        loss, count = sums["loss"]
        factor = batch.size / (count or 1) / self.loss_scale
        grad_norm = (math.sqrt(norm_sum) if self.sharded else norm_sum) * factor
        finite = math.isfinite(loss) and math.isfinite(grad_norm)
        if not finite:
            for buffer, value in zip(saved_buffers(self.task), before, strict=True):
                buffer.copy_(value)
        elif factor != 1 and gradients:
            torch._foreach_mul_(gradients, factor)
        self._keep_score(finite, math.isfinite(loss), step)
        return Outcome(sums, grad_norm, finite and count > 0, stops > 0, seconds)

    def _backward(self, batch: Batch, step: int) -> dict[str, Any]:
        reseed(derive_seed(self.config.seed, "step", step, self.rank), self.device)  # so no random state is stored
        for parameter in self.parameters:
            parameter.grad = None
        sums: dict[str, Any] = {}
        scale = self.loss_scale * self.world_size / batch.size  # DDP and FSDP divide by the world size
        for part in batch.parts:
            with nullcontext() if part is batch.parts[-1] else self.accelerator.no_sync(self.model):
                metrics = self.model(part.data)
                loss = metrics["loss"].total
                loss.backward(torch.full_like(loss, 0 if part.is_filler else scale))
            for name, (total, count) in metrics.items():
                total, count = (0, 0) if part.is_filler else (total.detach(), count)
                sums[name] = (sums[name][0] + total, sums[name][1] + count) if name in sums else (total, count)
        return sums

    def _keep_score(self, finite: bool, loss_is_finite: bool, step: int) -> None:
        if finite:
            self.good_steps, self.bad_steps = self.good_steps + 1, 0
            if self.fp16 and self.good_steps % GROWTH_INTERVAL == 0:
                self.loss_scale *= 2
            return
        self.good_steps = 0
        if self.fp16 and loss_is_finite and self.loss_scale > 2**-10:  # a routine overflow
            self.loss_scale /= 2
            return
        self.bad_steps += 1
        what = "gradient" if loss_is_finite else "loss"
        if self.bad_steps >= self.config.train.max_bad_steps:
            raise RunError(
                f"the {what} was not finite for {self.bad_steps} steps in a row, up to step {step + 1}. Checkpoints "
                "from before are intact. Try a lower optim.lr, or look for the cause with train.overfit=true."
            )
        warn(f"step {step + 1}: the {what} is not finite, so the update is skipped")

    def state_dict(self) -> dict[str, Any]:
        return {"loss_scale": self.loss_scale, "good_steps": self.good_steps, "bad_steps": self.bad_steps}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.good_steps, self.bad_steps = state["good_steps"], state["bad_steps"]
        if self.fp16:
            self.loss_scale = state["loss_scale"]
