"""Evaluation that counts each example once, on any number of processes."""

import math
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist
from accelerate import Accelerator
from torch import Tensor, nn

from ..data.batches import Batches
from ..task import Mean, Task
from ..utils import GlobalTimer, UserError, is_distributed
from ..utils.errors import did_you_mean
from ..utils.processes import sum_over_processes
from ..utils.seeds import derive_seed, reseed
from .hardware import saved_buffers, share_buffers


class Evaluation:
    def __init__(self, task: Task, accelerator: Accelerator) -> None:
        self.accelerator, self.seed = accelerator, task.config.seed
        self.batches = Batches(task, "val")
        self.timer = GlobalTimer()
        self.count = 0  # the items that the loss is a mean of

    def __call__(self, tasks: dict[str, Any]) -> dict[str, Any]:
        """The metrics of each task, such as the model and its EMA, under its prefix."""
        self.timer.resume()
        metrics: dict[str, Any] = {}
        for prefix, task in tasks.items():
            share_buffers(saved_buffers(task))
            with self._evaluating(task):
                own = self._means(task) | self._others(task)
            metrics |= {f"{prefix}/{name}": value for name, value in own.items()}
        self.timer.pause()
        return metrics

    def _means(self, task: Task) -> dict[str, float]:
        sums: dict[str, float] = defaultdict(float)
        counts: dict[str, float] = defaultdict(float)
        for index, batch in enumerate(self.batches.load(self.accelerator.device)):
            reseed(derive_seed(self.seed, "val", index, self.accelerator.process_index), self.accelerator.device)
            for part in batch.parts:
                for name, mean in task(part.data).items():
                    total, count = (0.0, 0.0) if part.is_filler else map(float, mean)
                    sums[name] += total
                    counts[name] += count
        summed = iter(sum_over_processes([value for name in sums for value in (sums[name], counts[name])]))
        pairs = {name: (next(summed), next(summed)) for name in sums}
        self.count = round(pairs["loss"][1])
        return {name: total / count if count else math.nan for name, (total, count) in pairs.items()}

    def _others(self, task: Task) -> dict[str, float | str]:
        if type(task).evaluate is Task.evaluate:
            return {}
        reseed(derive_seed(self.seed, "evaluate"), self.accelerator.device)
        values = task.evaluate()
        for name, value in values.items():
            try:
                values[name] = value if isinstance(value, str) else float(value)
            except (TypeError, ValueError, RuntimeError):
                raise UserError(f"{type(task).__name__}.evaluate: {name} must be one number, or text") from None
        if is_distributed():
            dist.broadcast_object_list(agreed := [values])  # all must agree on what is best
            return agreed[0]
        return values

    def try_out(self, task: Task, wanted: str | None) -> None:
        """Runs one micro-batch and looks for the metric, so that a mistake shows before a run folder is made."""
        with self._evaluating(task):
            metrics = task(next(self.batches.load(task.device)).parts[0].data)
        means = isinstance(metrics, dict) and "loss" in metrics and all(isinstance(m, Mean) for m in metrics.values())
        if not means or not all(isinstance(total, Tensor) and total.ndim == 0 for total, _ in metrics.values()):
            raise UserError(f'{type(task).__name__}.forward must return {{"loss": Mean(total, count), ...}} of scalars')
        names = list(metrics)
        if wanted and wanted.partition("/")[2] not in names:
            with self._evaluating(task):
                names += self._others(task)
        prefixes = ["val"] if task.config.ema.decay is None else ["val", "val_ema"]
        if wanted and wanted not in (known := [f"{prefix}/{name}" for prefix in prefixes for name in names]):
            raise UserError(f"checkpoint.best_metric: there is no {wanted}{did_you_mean(wanted, known)}")

    @contextmanager
    def _evaluating(self, task: nn.Module) -> Iterator[None]:
        modes = [(module, module.training) for module in task.modules()]
        task.eval()
        with torch.no_grad(), self.accelerator.autocast():
            yield
        for module, mode in modes:  # a task may keep some of its modules in eval mode
            module.training = mode

    def state_dict(self) -> dict[str, Any]:
        return {"count": self.count, **self.timer.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.count = state["count"]
        self.timer.load_state_dict(state)
