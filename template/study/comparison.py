"""Groups runs that differ only in their seed, and ranks them in two tables of text."""

import json
import math
from collections import Counter
from typing import Any

import numpy as np

from ..run.display import is_score
from ..training.best import higher_is_better
from ..utils import UserError
from ..utils.errors import did_you_mean
from .records import Record

Table = list[list[str]]  # the header first


class Comparison:
    def __init__(self, runs: list[Record], metric: str | None = None) -> None:
        known = list(dict.fromkeys(key for run in runs for key in run.last))
        if metric and metric not in known:
            raise UserError(f"--metric: no run has {metric}{did_you_mean(metric, known)}")
        goals = Counter(
            (str(run.config.get("checkpoint.best_metric")), str(run.config.get("checkpoint.best_mode"))) for run in runs
        )
        goal, mode = goals.most_common(1)[0][0]
        losses = sorted((key for key in known if key.endswith("/loss")), key=lambda key: not is_score(key))
        self.metric = metric or (goal if goal in known else [*losses, "val/loss"][0])
        self.sign = -1 if higher_is_better(self.metric, mode if self.metric == goal else "auto") else 1
        self.metrics = [self.metric, *(key for key in known if is_score(key) and key != self.metric)]

        configs = [run.config for run in runs if run.config]
        keys = dict.fromkeys(key for config in configs for key in config if not key.startswith(("run.", "wandb.")))
        self.keys = [key for key in keys if key != "seed" and len({_text(each.get(key)) for each in configs}) > 1]
        groups: dict[tuple[str, ...] | None, list[Record]] = {}
        for run in sorted(runs, key=lambda run: self._rank([run])):
            settings = tuple(_text(run.config.get(key)) for key in self.keys) if run.config else None
            groups.setdefault(settings, []).append(run)
        self.groups = sorted(groups.items(), key=lambda item: (self._rank(_finished(item[1])), self._rank(item[1])))

    def _rank(self, runs: list[Record]) -> float:
        mean = sum(run.last.get(self.metric, math.nan) for run in runs) / len(runs) if runs else math.nan
        return math.inf if math.isnan(mean) else self.sign * mean

    @property
    def caption(self) -> str:
        best = "highest" if self.sign < 0 else "lowest"
        return f"Ranked by the last {self.metric}, {best} first. Mean ± standard deviation over the finished runs."

    def settings_table(self) -> Table:
        rows = [["#", *self.keys, "finished", *self.metrics, "train_seconds"]]
        for rank, (settings, runs) in enumerate(self.groups, 1):
            done = _finished(runs)
            repeats = len(done) - len({_text(run.config.get("seed")) for run in done})
            count = f"{len(done)}/{len(runs)}" + f" ({repeats} with a repeated seed)" * (repeats > 0)
            cells = [
                _spread([run.last[key] for run in done if key in run.last]) for key in [*self.metrics, "train_seconds"]
            ]
            rows.append([str(rank), *(settings or ["?"] * len(self.keys)), count, *cells])
        return rows

    def runs_table(self) -> Table:
        rows = [["#", "run", "seed", "status", "step", *self.metrics, "train_seconds"]]
        for rank, (_, runs) in enumerate(self.groups, 1):
            for run in runs:
                cells = [
                    _spread([run.last[key]] if key in run.last else []) for key in [*self.metrics, "train_seconds"]
                ]
                seed, step = _text(run.config.get("seed", "?")), _text(run.last.get("step", "?"))
                rows.append([str(rank), _text(run.name), seed, _text(run.status), step, *cells])
        return rows


def as_text(table: Table) -> str:
    table = [[_text(cell) for cell in row] for row in table]
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in table)


def _finished(runs: list[Record]) -> list[Record]:
    return [run for run in runs if run.status == "finished"]


def _spread(values: list[float]) -> str:
    if not values:
        return "-"
    with np.errstate(all="ignore"):
        mean, deviation = np.mean(values), np.std(values, ddof=len(values) > 1)
    text = f"{mean:.4f}" if 0.01 <= abs(mean) < 1e5 else f"{mean:.4g}"
    return f"{text} ± {deviation:.2g}" if len(values) > 1 else text


def _text(value: Any) -> str:
    """As typed, except for what would steer a terminal."""
    text = value if isinstance(value, str) else json.dumps(value)
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)
