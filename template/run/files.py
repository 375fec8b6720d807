"""Reads and writes the small files of a run folder."""

import json
from pathlib import Path
from typing import Any

from ..config import Config, load_config
from ..utils import UserError, strict_json, warn
from ..utils.files import sha256_of, write_text
from .checkpoint_format import FORMAT, require_known_format
from .claims import require_own


def write_json(path: Path, content: dict[str, Any]) -> None:
    require_own(path.parent)
    write_text(path, strict_json({"format": FORMAT, **content}, indent=2) + "\n")


def read_json(path: Path) -> dict[str, Any]:
    """The content of a versioned file, or nothing if the file is missing or damaged."""
    try:
        content = json.loads(path.read_bytes())
    except (OSError, ValueError):
        return {}
    if not isinstance(content, dict) or "format" not in content:
        return {}
    require_known_format(content, path)
    return content


def read_run(run: Path, overrides: list[str] | None = None) -> tuple[Config, dict[str, Any]]:
    """The run's config, and its task.json: the task's `assets` and the checksums of its `data`."""
    if not (run / "config.yaml").is_file():
        raise UserError(f"{run} is not a run folder: it has no config.yaml")
    if not {"assets", "data"} <= (saved := read_json(run / "task.json")).keys():
        raise UserError(f"{run / 'task.json'} is missing or damaged")
    return load_config(overrides=overrides or [], base=run / "config.yaml"), saved


def damaged_weights(run: Path, summary: dict[str, Any], *names: str) -> list[Path]:
    """Those of a finished run's files of weights, or of the named ones, that are not as it wrote them."""
    sums = summary.get("checksums", {"model.safetensors": None})  # the first runs have none
    files = {run / name: known for name, known in sums.items() if name in (names or sums)}
    return [file for file, known in files.items() if not file.is_file() or (known and sha256_of(file) != known)]


def parse_row(line: bytes) -> dict[str, Any] | None:
    """A line of metrics.jsonl, unless it is torn."""
    try:
        row = json.loads(line)
    except ValueError:
        return None
    return row if isinstance(row, dict) and isinstance(row.get("step"), int) else None


def record_evaluation(run: Path, evaluation: dict[str, Any]) -> None:
    """For report.py. The step tells whether the run has been trained further since."""
    row = {"format": FORMAT, "step": read_json(run / "summary.json").get("step"), **evaluation}
    try:
        with (run / "evaluations.jsonl").open("a") as file:
            file.write(strict_json(row) + "\n")
    except OSError as error:
        warn(f"report.py will not show these scores, as {error.filename} cannot be written: {error.strerror}")


def write_failure(run: Path, summary: dict[str, Any]) -> None:
    try:
        write_json(run / "summary.json", summary)
    except OSError:  # a full disk has no room for a new file, but the old one's block is ours
        with (run / "summary.json").open("r+") as file:
            text = file.read().replace('"status": "running"', '"status":  "failed"')
            file.seek(0)
            file.write(text)
