"""Reads what runs have written, be they finished, live or damaged. It builds nothing that a config names."""

import math
import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..config import flatten
from ..run.files import parse_row, read_json
from ..utils import UserError, load_config_from_yaml

POINTS = 300  # of a curve


@dataclass
class Record:
    folder: Path
    name: str
    config: dict[str, Any]  # flat
    status: str
    last: dict[str, float]  # the metrics, `step` and `train_seconds`

    def rows(self) -> list[dict[str, float]]:
        """Evenly spaced lines of metrics.jsonl, with the last ones. Parsing all of a long run would be slow."""
        try:
            lines = (self.folder / "metrics.jsonl").read_bytes().split(b"\n")
        except OSError:
            return []
        sample: set[bytes] = set()
        scores = [f'"{split}/'.encode() for split in self.config.get("eval.splits", ["val"])]
        for kind in (lines, [line for line in lines if any(name in line for name in scores)]):
            sample.update(kind[:: 1 + len(kind) // POINTS], kind[-3:])
        return sorted((_numbers(row) for row in map(parse_row, sample) if row), key=lambda row: row["step"])


def find_runs(paths: list[Path]) -> list[Record]:
    folders: dict[Path, Path] = {}
    for path in paths:
        if not (found := list(_run_folders(path.expanduser()))):
            raise UserError(f"{path} holds no run")
        folders |= {folder.resolve(): folder for folder in found}
    root = os.path.commonpath([folder.parent for folder in folders])
    return [_read(folder, str(folder.relative_to(root))) for folder in folders]


def _run_folders(path: Path) -> Iterator[Path]:
    if any((path / name).is_file() for name in ("summary.json", "metrics.jsonl", "task.json")):
        yield path
    elif path.is_dir():
        for child in sorted(path.iterdir()):
            if not child.name.startswith(".") and not (
                child.is_symlink() and path.resolve().is_relative_to(child.resolve())
            ):
                yield from _run_folders(child)


def _read(folder: Path, name: str) -> Record:
    try:
        summary = read_json(folder / "summary.json")
        config = flatten(load_config_from_yaml(folder / "config.yaml"))
    except UserError:
        summary, config = {}, {}
    metrics = summary.get("metrics")
    is_whole = isinstance(metrics, dict) and config and "status" in summary
    record = Record(folder, name, config, str(summary["status"]) if is_whole else "damaged", {})
    if is_whole:
        record.last = _numbers({**summary["metrics"], **{key: summary.get(key) for key in ("step", "train_seconds")}})
    if record.status not in ("finished", "stopped"):  # its summary is behind
        for row in record.rows():
            record.last |= row
    return record


def _numbers(row: dict[str, Any]) -> dict[str, float]:
    return {
        key: math.nan if value is None else value for key, value in row.items() if isinstance(value, int | float | None)
    }
