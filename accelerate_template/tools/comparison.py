"""Reads runs, be they finished, live or damaged, groups the repeats of each setting, and ranks them.

It builds nothing that a config names.
"""

import json
import math
import os
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from ..config.loading import fields_of, flatten
from ..config.schema import Config
from ..config.yaml import load_config_from_yaml
from ..console import warn
from ..errors import UserError, did_you_mean
from ..log.display import is_score
from ..log.launches import code_of
from ..log.logger import parse_row
from ..redaction import MARK
from ..remote import as_url, fetch, name_of
from ..step.best import higher_is_better
from ..store.records import read_json
from ..store.storage import open_runs

POINTS = 300  # of a curve
SPIKY = [re.compile(key + rb'": (-?\d[\d.e+-]*)') for key in (rb"/loss", rb'"grad_norm_max(?:/[^"]*)?')]
DEFAULTS = {key: field.default for key, field in fields_of(Config) if not field.is_required()}
Numbers = dict[str, float]
Table = list[list[str]]  # the header first


@dataclass
class Record:
    folder: Path
    name: str
    config: dict[str, Any]  # flat
    status: str
    last: Numbers  # the metrics, `step` and `train_seconds`
    best: dict[str, Any]  # the best checkpoint's metric, value and step

    def rows(self) -> list[Numbers]:
        """Returns evenly spaced lines of metrics.jsonl, its last ones and its spikes. Parsing all would be slow."""
        lines = self._lines("metrics.jsonl")
        sample = set(_spikes(lines))
        scores = [f'"{split}/'.encode() for split in self.config.get("eval.splits", ["val"])]
        for kind in (lines, [line for line in lines if any(name in line for name in scores)]):
            sample.update(kind[:: 1 + len(kind) // POINTS], kind[-3:])
        return sorted((_numbers(row) for row in map(parse_row, sample) if row), key=lambda row: row["step"])

    def at_best(self, metric: str, sign: int) -> Numbers:
        """Returns the line of the log in which the metric, times the sign, is lowest."""
        name = json.dumps(metric).encode()
        rows = [_numbers(row) for line in self._lines("metrics.jsonl") if name in line and (row := parse_row(line))]
        if self.status == "finished" and self.best.get("metric") == metric and self.best.get("step"):
            # The run's own choice: its last line may be of the whole split, and the others of a sample.
            rows = [row | {metric: self.best["value"]} for row in rows if row["step"] == self.best["step"]]
        finite = [row for row in rows if math.isfinite(row.get(metric, math.nan))]
        return min(finite, key=lambda row: sign * row[metric], default={})

    def evaluations(self, at: str) -> Numbers:
        """Returns what eval.py found on other splits. Scores of other weights than those `at` names say so."""
        found: Numbers = {}
        for row in filter(None, map(parse_row, self._lines("evaluations.jsonl"))):
            is_current = row["step"] == self.last.get("step")
            if is_current and row.get("split") not in self.config.get("eval.splits", ["val"]):
                is_of_best = str(row.get("weights")).startswith("best")
                mark = "" if is_of_best == (at == "best") else " (best)" if is_of_best else " (last)"
                found |= {key + mark: value for key, value in _numbers(row.get("scores", {})).items() if "/" in key}
        return found

    def _lines(self, name: str) -> list[bytes]:
        try:
            return fetch(self.folder / name).read_bytes().split(b"\n")
        except OSError:
            return []


def _spikes(lines: list[bytes]) -> Iterator[bytes]:
    """Gives the line with the highest loss, and the one with the largest gradient, of each stretch that is thinned."""
    if (stride := 1 + len(lines) // POINTS) == 1:
        return
    for pattern in SPIKY:
        values = [float(found[1]) if (found := pattern.search(line)) else -math.inf for line in lines]
        for start in range(0, len(lines), stride):
            yield lines[start + int(np.argmax(values[start : start + stride]))]


def find_runs(paths: Sequence[str | Path]) -> list[Record]:
    folders: dict[Path, None] = {}
    for path in paths:
        if not (found := list(_run_folders(open_runs(path), set()))):
            raise UserError(f"{as_url(path) or path} holds no run")
        folders |= dict.fromkeys(folder.resolve() for folder in found)
    root = os.path.commonpath([folder.parent for folder in folders])
    names = {folder: str(folder.relative_to(root)) for folder in folders}
    return [_read(folder, name_of(folder) if MARK in name else name) for folder, name in names.items()]


def _run_folders(path: Path, seen: set[str]) -> Iterator[Path]:
    if not os.path.isdir(path) or os.path.realpath(path) in seen:
        return
    seen.add(os.path.realpath(path))
    try:
        names = sorted(os.listdir(path))
    except OSError as error:
        return warn(f"skipping {path}: {error.strerror}")
    if {"summary.json", "metrics.jsonl", "task.json"} & {*names}:
        yield path
        return
    for child in (path / name for name in names if not name.startswith(".")):
        if not path.resolve().is_relative_to(os.path.realpath(child)):  # a link that leads back up
            yield from _run_folders(child, seen)


def _read(folder: Path, name: str) -> Record:
    try:
        summary = read_json(folder / "summary.json")
        config = flatten(load_config_from_yaml(folder / "config.yaml"))
    except UserError:
        summary, config = {}, {}
    is_whole = isinstance(summary.get("metrics"), dict) and config and "status" in summary
    status = str(summary["status"]) if is_whole else "damaged"
    if config:  # an older run lacks the newer keys
        config |= {key: value for key, value in DEFAULTS.items() if key not in config}
    if config.get("run.branch_from"):  # the step alone, since each seed has a parent of its own
        config["run.branch_from"] = Path(config["run.branch_from"]).name
    if config and (code := code_of(folder)):
        config["code"] = code
    record = Record(folder, name, config, status, {}, summary.get("best") or {})
    if is_whole:
        record.last = _numbers({**summary["metrics"], **{key: summary.get(key) for key in ("step", "train_seconds")}})
    if status not in ("finished", "stopped"):  # its summary is behind
        for row in record.rows():
            record.last |= row
    return record


def _numbers(row: dict[str, Any]) -> Numbers:
    return {
        key: math.nan if value is None else value for key, value in row.items() if isinstance(value, int | float | None)
    }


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
        self.columns = [*self.metrics, *(["step"] if self.at == "best" else []), "train_seconds"]

        configs = [run.config for run in runs if run.config]
        keys = dict.fromkeys(key for config in configs for key in config if not key.startswith(("run.", "wandb.")))
        keys |= {"run.branch_from": None, "code": None}
        if unknown := sorted(set(over) - keys.keys()):
            raise UserError(f"--over: no run has the key {unknown[0]}{did_you_mean(unknown[0], keys)}")
        self.over = list(dict.fromkeys(["seed", *over]))
        varying = [key for key in keys if len({_text(config.get(key)) for config in configs}) > 1]
        self.keys = [key for key in varying if key not in self.over]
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
        text = f"Ranked by the {self.at} {self.metric}, {first} first. Mean ± standard deviation of the finished runs."
        return text + (" Runs of different code are kept apart; --over code joins them." if "code" in self.keys else "")

    def settings_table(self) -> Table:
        rows = [["#", *self.keys, "finished", *self.columns]]
        for rank, (settings, runs) in enumerate(self.groups, 1):
            done = _finished(runs)
            repeats = len(done) - len({_settings(run, self.over) for run in done})
            count = f"{len(done)}/{len(runs)}" + (f" ({repeats} with a repeated seed)" if repeats else "")
            cells = [_shown(self._all(done, key), key) for key in self.columns]
            rows.append([str(rank), *(settings or ["?"] * len(self.keys)), count, *cells])
        return rows

    def numbers_table(self) -> list[list[Any]]:
        """Returns the table of settings for a spreadsheet: a number in each cell, with all its digits."""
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
        return f"{mean:.0f}" + (f" ± {spread:.0f}" if len(values) > 1 else "")
    text = f"{mean:.4f}" if 0.01 <= abs(mean) < 1e5 else f"{mean:.4g}"
    return text + (f" ± {spread:.2g}" if len(values) > 1 else "")


def _text(value: Any) -> str:
    """Returns a value as it was typed, except for what would steer a terminal."""
    text = value if isinstance(value, str) else json.dumps(value)
    return "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in text)
