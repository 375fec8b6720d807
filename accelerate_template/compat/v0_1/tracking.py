"""The record of a run, read from the parts of the loop."""

from pathlib import Path
from typing import Any

from ...config.schema import Config
from ...distributed.group import get_world_size, is_main_process
from ...distributed.shutdown import Failure, this_process
from ...log.logger import Logger, MetricWindow
from ...log.trackers import WandbTracker
from ...modules import get_param_count
from ...step.loop import Timer
from ...step.metrics import reduce_loss
from ...store.folder import write_json
from ...task import RunInfo
from .batches import Batches
from .evaluation import Evaluation
from .gradients import Outcome
from .progress import Best, Progress


class WandbLog(WandbTracker):
    def finish(self, status: str = "finished", patience: float = 120) -> None:
        super().finish(status, patience)


class Tracker(MetricWindow):
    def __init__(
        self, config: Config, timer: Timer, progress: Progress, best: Best, batches: Batches, val: Evaluation
    ) -> None:
        super().__init__()
        self.config, self.timer, self.progress, self.best = config, timer, progress, best
        self.batches, self.val = batches, val

    def open(self, folder: Path, launched: float) -> None:
        self.folder, self.launched = folder, launched
        self.start(self.timer.get_time(), self.progress.examples)
        self._tell_task()
        self.write_summary("running")
        self.run_log = Logger(folder, self.progress.step, self.progress.done, self.config)
        this_process.clean_ups.append(self._record_failure)

    def add(self, outcome: Outcome) -> None:  # type: ignore[override]
        super().add("", outcome.sums, outcome.sums["loss"][1], outcome.grad_norm, self.progress.step)
        self.norms.clear()  # as that release does not tell us what was clipped
        self._tell_task()

    def training_metrics(self) -> dict[str, float]:
        waited = reduce_loss({"waited": self.batches.waited})["waited"]
        return self.take_row(self.timer.get_time(), self.progress.examples, waited)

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
            "eval_seconds": self.val.seconds,
            "wall_seconds": self.wall_seconds,
            "val_count": self.val.count,
            "best": {"metric": self.best.metric, "value": self.best.value, "step": self.best.step},
            "metrics": self.latest,
        }

    def _record_failure(self, failure: Failure) -> None:
        write_json(self.folder / "summary.json", self._summary("failed", error=failure.cause))
        self.run_log.close("failed")
