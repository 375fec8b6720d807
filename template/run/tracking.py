"""The record of a run: metrics.jsonl and summary.json, mirrored to wandb and the console."""

import time
from collections import defaultdict
from pathlib import Path
from typing import Any

import torch

from ..config import Config
from ..data.batches import Batches
from ..training.evaluation import Evaluation
from ..training.gradients import Outcome
from ..training.progress import Best, Progress
from ..utils import AverageMeter, GlobalTimer, get_param_count, get_world_size, is_main_process, reduce_loss
from ..utils.files import replacing
from . import failures
from .console import Display, say
from .files import parse_row, strict_json, write_json
from .wandb_log import WandbLog


class Tracker:
    def __init__(
        self, config: Config, timer: GlobalTimer, progress: Progress, best: Best, batches: Batches, val: Evaluation
    ) -> None:
        self.config, self.timer, self.progress, self.best = config, timer, progress, best
        self.batches, self.val = batches, val
        self.means: dict[str, AverageMeter] = defaultdict(AverageMeter)  # since the last line
        self.latest: dict[str, Any] = {}
        self.items = self.earlier_wall_seconds = 0.0

    def open(self, folder: Path, launched: float) -> None:
        self.folder, self.launched = folder, launched
        self.mark = self._counters()
        self.write_summary("running")
        failures.clean_ups.append(self._record_failure)
        rows = _rewind(folder / "metrics.jsonl", self.progress.step) if is_main_process() else []
        self.file = (folder / "metrics.jsonl").open("a", buffering=1) if is_main_process() else None
        self.wandb = WandbLog(self.config, folder, "train", rows)
        self.display = Display(self.progress.done)

    def add(self, outcome: Outcome) -> None:
        self.items += outcome.sums["loss"][1]
        for name, (total, count) in outcome.sums.items():
            self.means[name].update(total / count if count else 0.0, count)

    def training_metrics(self) -> dict[str, float]:
        """Means since the last call, and where the time went. Every process must call this."""
        row = {f"train/{name}": mean.avg if mean.count else float("nan") for name, mean in self.means.items()}
        self.means.clear()
        mark, self.mark = self.mark, self._counters()
        seconds, examples, items, waited = (now - before for now, before in zip(self.mark, mark, strict=True))
        row |= {"speed/examples": examples / seconds, "speed/items": items / seconds}
        row |= reduce_loss({"speed/data_wait": waited / seconds})
        if torch.cuda.is_initialized():
            row["memory/peak_gib"] = torch.cuda.max_memory_allocated() / 2**30
        return row

    def _counters(self) -> tuple[float, ...]:
        return self.timer.get_time(), self.progress.examples, self.items, self.batches.waited

    def log(self, metrics: dict[str, Any]) -> None:
        """Writes this step's one line. Text, such as samples, is printed instead."""
        numbers = {key: value for key, value in metrics.items() if not isinstance(value, str)}
        row = {"step": self.progress.step, **numbers, "train_seconds": self.timer.get_time()}
        if "val/loss" in numbers:  # no score of an earlier evaluation stays beside the new ones
            self.latest = {key: value for key, value in self.latest.items() if not key.startswith("val")}
        self.latest |= numbers
        if self.file:
            self.file.write(strict_json(row) + "\n")
            self.wandb.log(row)
            self.display.show(row, self.progress.done)
            for key, text in metrics.items():
                if isinstance(text, str) and key.startswith("val/"):
                    say(f"{key}:\n{text}\n")

    def write_summary(self, status: str, **extra: str) -> None:
        if is_main_process() or status == "failed":
            summary = {
                "status": status,
                **extra,
                "step": self.progress.step,
                "world_size": get_world_size(),
                "params": get_param_count(self.batches.task),
                "train_seconds": self.timer.get_time(),
                "eval_seconds": self.val.timer.get_time(),
                "wall_seconds": self._wall_seconds(),
                "val_count": self.val.count,
                "best": {"metric": self.best.metric, "value": self.best.value, "step": self.best.step},
                "metrics": self.latest,
            }
            write_json(self.folder / "summary.json", summary)

    def close(self, status: str) -> None:
        self.write_summary(status)
        self.display.close()
        self.wandb.finish(patience=120 if status == "finished" else 3)

    def _record_failure(self, cause: str) -> None:
        try:
            self.write_summary("failed", error=cause)
        except OSError:  # a full disk has no room for a new file, but the old one's block is ours
            with (self.folder / "summary.json").open("r+") as file:
                text = file.read().replace('"status": "running"', '"status":  "failed"')
                file.seek(0)
                file.write(text)
        self.wandb.finish(patience=3, exit_code=1)

    def _wall_seconds(self) -> float:
        return self.earlier_wall_seconds + time.monotonic() - self.launched

    def state_dict(self) -> dict[str, Any]:
        means = {name: mean.state_dict() for name, mean in self.means.items()}
        return {"means": means, "latest": self.latest, "wall_seconds": self._wall_seconds()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.latest, self.earlier_wall_seconds = state["latest"], state["wall_seconds"]
        for name, mean in state["means"].items():
            self.means[name].load_state_dict(mean)


def _rewind(path: Path, step: int) -> list[dict[str, Any]]:
    """Drops torn lines and those of steps that will be run again, and returns the rest."""
    lines = path.read_bytes().splitlines() if path.exists() else []
    kept = [(line, row) for line in lines if (row := parse_row(line)) and row["step"] <= step]
    with replacing(path) as partial:
        partial.write_bytes(b"".join(line + b"\n" for line, _ in kept))
    return [row for _, row in kept]
