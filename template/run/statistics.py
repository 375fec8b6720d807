"""The numbers of the log's next line, and of the summary."""

import time
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import torch

from ..training.results import Sums, averages
from ..utils import AverageMeter
from .display import is_score


class Statistics:
    def __init__(self, launched: float) -> None:
        self.launched, self.earlier_wall_seconds = launched, 0.0
        self.latest: dict[str, Any] = {}  # the last value of each metric
        self.has_had_items = False
        # Since the last line, by phase:
        self.means: dict[str, dict[str, AverageMeter]] = defaultdict(lambda: defaultdict(AverageMeter))
        self.updates: dict[str, Any] = {}
        self.items = 0.0
        self.mark = (0.0, 0.0, 0.0, 0.0)

    def add(self, phase: str, sums: Sums, items: float, update: Mapping[str, Any]) -> None:
        self.items += items
        self.has_had_items |= items > 0
        for name, (total, count) in sums.items():
            self.means[phase][name].update(total / count if count else 0.0, count)
        self.updates |= {f"{name}/{phase}" if phase else name: value for name, value in update.items()}

    def training_row(self, seconds: float, examples: int, waited: float) -> dict[str, Any]:
        """Means since the last call, and where the time went. The arguments are totals."""
        row: dict[str, Any] = {}
        for phase, meters in self.means.items():
            means = averages({name: (meter.sum, meter.count) for name, meter in meters.items()})
            row |= {"/".join(filter(None, ["train", phase, name])): mean for name, mean in means.items()}
        mark, self.mark = self.mark, (seconds, examples, self.items, waited)
        seconds, new, items, waited = (now - before for now, before in zip(self.mark, mark, strict=True))
        row |= {"speed/examples": new / seconds, "speed/items": items / seconds, "speed/data_wait": waited / seconds}
        if torch.cuda.is_initialized():
            row["memory/peak_gib"] = torch.cuda.max_memory_allocated() / 2**30
        row |= self.updates
        self.means.clear()
        self.updates = {}
        return row

    def remember(self, row: dict[str, Any]) -> None:
        numbers = {key: value for key, value in row.items() if not isinstance(value, str | bytes)}
        if any(map(is_score, numbers)):  # no score of an earlier evaluation stays beside the new ones
            self.latest = {key: value for key, value in self.latest.items() if not is_score(key)}
        self.latest |= numbers

    @property
    def wall_seconds(self) -> float:
        return self.earlier_wall_seconds + time.monotonic() - self.launched

    def state_dict(self) -> dict[str, Any]:
        phases = {phase: {name: each.state_dict() for name, each in own.items()} for phase, own in self.means.items()}
        kept = ("updates", "latest", "wall_seconds", "has_had_items")
        return {"phases": phases} | {name: getattr(self, name) for name in kept}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        # compat: begin
        if "means" in state:
            state |= {"phases": {"": state["means"]}, "updates": {}, "has_had_items": True}
        # compat: end
        self.latest, self.updates, self.has_had_items = state["latest"], state["updates"], state["has_had_items"]
        self.earlier_wall_seconds = state["wall_seconds"]
        for phase, meters in state["phases"].items():
            for name, meter in meters.items():
                self.means[phase][name].load_state_dict(meter)
