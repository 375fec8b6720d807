"""Groups the runs that are repeats of one setting, and ranks them."""

import json
import math
from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np

from ..run.display import is_score
from ..training.best import higher_is_better
from ..utils import UserError
from ..utils.errors import did_you_mean
from .records import Record

Table = list[list[str]]  # the header first


class Comparison:
    def __init__(
        self, runs: list[Record], metric: str | None = None, at: str | None = None, over: Sequence[str] = ()
    ) -> None:
        """Runs that differ only in their seed, and in the keys of `over`, are one setting."""
        self.at = at or ("best" if any(run.config.get("train.patience") for run in runs) else "last")
        self._choose_metric(runs, metric)
        self.values = {run.name: self._values_of(run) for run in runs}
        known = dict.fromkeys(key for values in self.values.values() for key in values)
        self.metrics = [self.metric, *(key for key in known if is_score(key) and key != self.metric)]
        self.columns = [*self.metrics, *["step"] * (self.at == "best"), "train_seconds"]

        configs = [run.config for run in runs if run.config]
        keys = dict.fromkeys(key for config in configs for key in config if not key.startswith(("run.", "wandb.")))
        keys["run.branch_from"] = None
        for key in set(over) - keys.keys():
            raise UserError(f"--over: no run has the key {key}{did_you_mean(key, keys)}")
        self.over = list(dict.fromkeys(["seed", *over]))
        self.keys = [key for key in keys if key not in self.over and len({_text(c.get(key)) for c in configs}) > 1]
        groups: dict[tuple[str, ...] | None, list[Record]] = {}
        for run in sorted(runs, key=lambda run: self._rank([run])):
            groups.setdefault(_settings(run, self.keys) if run.config else None, []).append(run)
        self.groups = sorted(groups.items(), key=lambda item: (self._rank(_finished(item[1])), self._rank(item[1])))

    def _choose_metric(self, runs: list[Record], asked: str | None) -> None:
        known = list(dict.fromkeys(key for run in runs for key in run.last | run.evaluations(self.at)))
        if asked and asked not in known:
            raise UserError(f"--metric: no run has {asked}{did_you_mean(asked, known)}")
        goals = Counter(_settings(run, ["checkpoint.best_metric", "checkpoint.best_mode"]) for run in runs)
        self.goal, self.mode = goals.most_common(1)[0][0]
        losses = sorted((key for key in known if key.endswith("/loss")), key=lambda key: not is_score(key))
        self.metric = asked or (self.goal if self.goal in known else [*losses, "val/loss"][0])

    def _sign(self, metric: str) -> int:
        return -1 if higher_is_better(metric, self.mode if metric == self.goal else "auto") else 1

    def _values_of(self, run: Record) -> dict[str, float]:
        chosen_by = self.metric if self.metric in run.last else self.goal
        logged = run.at_best(chosen_by, self._sign(chosen_by)) if self.at == "best" else run.last
        return logged | run.evaluations(self.at)

    def _all(self, runs: list[Record], key: str) -> list[float]:
        return [self.values[run.name][key] for run in runs if key in self.values[run.name]]

    def _rank(self, runs: list[Record]) -> float:
        mean = _mean_and_spread(self._all(runs, self.metric))[0]
        return math.inf if math.isnan(mean) else self._sign(self.metric) * mean

    @property
    def caption(self) -> str:
        first = "highest" if self._sign(self.metric) < 0 else "lowest"
        return f"Ranked by the {self.at} {self.metric}, {first} first. Mean ± standard deviation of the finished runs."

    def settings_table(self) -> Table:
        rows = [["#", *self.keys, "finished", *self.columns]]
        for rank, (settings, runs) in enumerate(self.groups, 1):
            done = _finished(runs)
            repeats = len(done) - len({_settings(run, self.over) for run in done})
            count = f"{len(done)}/{len(runs)}" + f" ({repeats} with a repeated seed)" * (repeats > 0)
            cells = [_shown(self._all(done, key), key) for key in self.columns]
            rows.append([str(rank), *(settings or ["?"] * len(self.keys)), count, *cells])
        return rows

    def numbers_table(self) -> list[list[Any]]:
        """The table of settings for a spreadsheet: a number in each cell, with all its digits."""
        names = [name for key in self.columns for name in (key, f"{key} std")]
        rows: list[list[Any]] = [["rank", *self.keys, "finished", *names, "runs"]]
        for rank, (settings, runs) in enumerate(self.groups, 1):
            done = _finished(runs)
            numbers = [number for key in self.columns for number in _mean_and_spread(self._all(done, key))]
            cells = ["" if math.isnan(number) else number for number in numbers]
            folders = "; ".join(run.name for run in runs)
            rows.append([rank, *(settings or ["?"] * len(self.keys)), len(done), *cells, folders])
        return rows

    def runs_table(self) -> Table:
        columns = ["step", *self.metrics, "train_seconds"]
        rows = [["#", "run", *self.over, "status", *columns]]
        for rank, (_, runs) in enumerate(self.groups, 1):
            for run in runs:
                repeat = _settings(run, self.over) if run.config else ["?"] * len(self.over)
                cells = [_shown(self._all([run], key), key) for key in columns]
                rows.append([str(rank), _text(run.name), *repeat, _text(run.status), *cells])
        return rows


def as_text(table: Table) -> str:
    table = [[_text(cell) for cell in row] for row in table]
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in table)


def _finished(runs: list[Record]) -> list[Record]:
    return [run for run in runs if run.status == "finished"]


def _settings(run: Record, keys: list[str]) -> tuple[str, ...]:
    return tuple(_text(run.config.get(key)) for key in keys)


def _mean_and_spread(values: list[float]) -> tuple[float, float]:
    with np.errstate(all="ignore"):
        mean = float(np.mean(values)) if values else math.nan
        return mean, float(np.std(values, ddof=1)) if len(values) > 1 else math.nan


def _shown(values: list[float], key: str) -> str:
    if not values:
        return "-"
    mean, spread = _mean_and_spread(values)
    if key == "step":
        return f"{mean:.0f}" + f" ± {spread:.0f}" * (len(values) > 1)
    text = f"{mean:.4f}" if 0.01 <= abs(mean) < 1e5 else f"{mean:.4g}"
    return text + f" ± {spread:.2g}" * (len(values) > 1)


def _text(value: Any) -> str:
    """As typed, except for what would steer a terminal."""
    text = value if isinstance(value, str) else json.dumps(value)
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)
