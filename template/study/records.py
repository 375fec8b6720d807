"""Reads what runs have written, be they finished, live or damaged. It builds nothing that a config names."""

import json
import math
import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..config import Config, flatten
from ..config.loading import fields_of
from ..run.files import parse_row, read_json
from ..utils import UserError, load_config_from_yaml, warn

POINTS = 300  # of a curve
DEFAULTS = {key: field.default for key, field in fields_of(Config) if not field.is_required()}
Numbers = dict[str, float]


@dataclass
class Record:
    folder: Path
    name: str
    config: dict[str, Any]  # flat
    status: str
    last: Numbers  # the metrics, `step` and `train_seconds`
    best: dict[str, Any]  # the best checkpoint's metric, value and step

    def rows(self) -> list[Numbers]:
        """Evenly spaced lines of metrics.jsonl, with the last ones. Parsing all of a long run would be slow."""
        lines, sample = self._lines("metrics.jsonl"), set[bytes]()
        scores = [f'"{split}/'.encode() for split in self.config.get("eval.splits", ["val"])]
        for kind in (lines, [line for line in lines if any(name in line for name in scores)]):
            sample.update(kind[:: 1 + len(kind) // POINTS], kind[-3:])
        return sorted((_numbers(row) for row in map(parse_row, sample) if row), key=lambda row: row["step"])

    def at_best(self, metric: str, sign: int) -> Numbers:
        """The line of the log in which the metric, times the sign, is lowest."""
        name = json.dumps(metric).encode()
        rows = [_numbers(row) for line in self._lines("metrics.jsonl") if name in line and (row := parse_row(line))]
        if self.status == "finished" and self.best.get("metric") == metric and self.best.get("step"):
            # The run's own choice: its last line may be of the whole split, and the others of a sample.
            rows = [row | {metric: self.best["value"]} for row in rows if row["step"] == self.best["step"]]
        finite = [row for row in rows if math.isfinite(row.get(metric, math.nan))]
        return min(finite, key=lambda row: sign * row[metric], default={})

    def evaluations(self, at: str) -> Numbers:
        """What eval.py found on other splits. Scores of other weights than those `at` names say so."""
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
            return (self.folder / name).read_bytes().split(b"\n")
        except OSError:
            return []


def find_runs(paths: list[Path]) -> list[Record]:
    folders: dict[Path, None] = {}
    for path in paths:
        if not (found := list(_run_folders(path.expanduser(), set()))):
            raise UserError(f"{path} holds no run")
        folders |= dict.fromkeys(folder.resolve() for folder in found)
    root = os.path.commonpath([folder.parent for folder in folders])
    return [_read(folder, str(folder.relative_to(root))) for folder in folders]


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
