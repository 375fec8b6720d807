"""Evaluation of a task and of its EMA's copy."""

import time
from typing import Any

from accelerate import Accelerator

from ...step.evaluation import BestScore, Evaluator
from ...task import Task, overrides
from .batches import Batches, refuse


class Evaluation(Evaluator):
    def __init__(self, task: Task, accelerator: Accelerator) -> None:
        self.batches = Batches(task, "val")
        super().__init__(task, {"val": [self.batches]}, accelerator, task.config.seed)

    def __call__(self, tasks: dict[str, Any]) -> dict[str, Any]:
        """The metrics of each task, such as the model and its EMA, under its prefix."""
        started = time.perf_counter()
        metrics: dict[str, Any] = {}
        for prefix, task in tasks.items():
            task.run_info = self.task.run_info._replace(is_ema=prefix.endswith("_ema"))
            evaluator = Evaluator(task, self.loaders, self.accelerator, self.seed)
            evaluator.needs_gradients = self.needs_gradients
            metrics |= {prefix + key.removeprefix("val"): value for key, value in evaluator.score().items()}
            self.count = evaluator.count
        self.seconds += time.perf_counter() - started
        if any(isinstance(value, bytes) for value in metrics.values()):
            raise refuse("pictures from `evaluate`")
        return metrics

    def try_out(self, task: Task, wanted: str | None) -> None:
        """Runs one micro-batch and looks for the metric, so that a mistake shows before a run folder is made."""
        names = self.dry_run()
        if self.collects or overrides(task, "count_items"):
            raise refuse("Collect" if self.collects else "a loss with terms")
        if wanted and wanted.partition("/")[2] not in names:
            names += [key.removeprefix("val/") for key in self.score(most_batches=1)]
        prefixes = ["val"] if task.config.ema.decay is None else ["val", "val_ema"]
        BestScore(wanted, "auto", None).require_among([f"{prefix}/{name}" for prefix in prefixes for name in names])
