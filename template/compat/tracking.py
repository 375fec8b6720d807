"""The record of a run, read from the parts of the loop."""

from pathlib import Path
from typing import Any

from ..config import Config
from ..run.files import write_failure, write_json
from ..run.log import RunLog
from ..run.statistics import Statistics
from ..task import RunInfo
from ..utils import GlobalTimer, failures, get_param_count, get_world_size, is_main_process, reduce_loss
from .batches import Batches
from .evaluation import Evaluation
from .gradients import Outcome
from .progress import Best, Progress


class Tracker(Statistics):
    def __init__(
        self, config: Config, timer: GlobalTimer, progress: Progress, best: Best, batches: Batches, val: Evaluation
    ) -> None:
        super().__init__(launched=0.0)
        self.config, self.timer, self.progress, self.best = config, timer, progress, best
        self.batches, self.val = batches, val

    def open(self, folder: Path, launched: float) -> None:
        self.folder, self.launched = folder, launched
        self.mark = (self.timer.get_time(), self.progress.examples, 0.0, 0.0)
        self._tell_task()
        self.write_summary("running")
        self.run_log = RunLog(folder, self.progress.step, self.progress.done, self.config)
        failures.clean_ups.append(self._record_failure)

    def add(self, outcome: Outcome) -> None:  # type: ignore[override]
        super().add("", outcome.sums, outcome.sums["loss"][1], {})
        self._tell_task()

    def training_metrics(self) -> dict[str, float]:
        waited = reduce_loss({"waited": self.batches.waited})["waited"]
        return self.training_row(self.timer.get_time(), self.progress.examples, waited)

    def log(self, metrics: dict[str, Any]) -> None:
        self.remember(metrics)
        row = {"step": self.progress.step, **metrics, "train_seconds": self.timer.get_time()}
        self.run_log.write(row, self.progress.done)

    def write_summary(self, status: str, **extra: str) -> None:
        if is_main_process():
            write_json(self.folder / "summary.json", self._summary(status, **extra))

    def close(self, status: str) -> None:
        self.write_summary(status)
        self.run_log.close(status)

    def _tell_task(self) -> None:
        self.batches.task.run_info = RunInfo(self.progress.step, self.progress.done, self.folder)

    def _summary(self, status: str, **extra: str) -> dict[str, Any]:
        return {
            "status": status,
            **extra,
            "step": self.progress.step,
            "done": self.progress.done,
            "last_done": self.progress.last_done,
            "world_size": get_world_size(),
            "params": get_param_count(self.batches.task),
            "train_seconds": self.timer.get_time(),
            "eval_seconds": self.val.timer.get_time(),
            "wall_seconds": self.wall_seconds,
            "val_count": self.val.count,
            "best": {"metric": self.best.metric, "value": self.best.value, "step": self.best.step},
            "metrics": self.latest,
        }

    def _record_failure(self, failure: failures.Failure) -> None:
        write_failure(self.folder, self._summary("failed", error=failure.cause))
        self.run_log.close("failed")
