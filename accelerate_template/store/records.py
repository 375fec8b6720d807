"""Reads and writes a run's small files: config.yaml, task.json and summary.json."""

import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ..config.loading import Layers, resolve_config, stored_settings
from ..config.schema import Config, HoldOut
from ..config.yaml import dump_yaml, load_config_from_yaml
from ..errors import UserError
from ..files import sha256_of, strict_json, write_text
from ..project import project_root
from ..ranks import is_main_process
from ..redaction import hide_setting
from ..remote import fetch, listing, url_of
from .upgrade import FORMAT, require_known_format, upgrade_setting, upgrade_summary, upgrade_task_record

Json = dict[str, Any]


def without_secrets(config: Any) -> Json:
    """Returns a dict or a pydantic model as the dict that may be stored or sent."""
    return hide_setting("", dict(config) if isinstance(config, Mapping) else config.model_dump(mode="json"))


def save_config(config: Any, folder: str | Path) -> None:
    """Writes a dict or a pydantic model to config.yaml in the folder, from rank 0 and without its secrets."""
    if is_main_process():
        write_text(Path(folder).expanduser() / "config.yaml", dump_yaml(without_secrets(config)))


def write_json(path: Path, content: Json) -> None:
    write_text(path, strict_json({"format": FORMAT, **content}, indent=2) + "\n")


def read_json(path: Path) -> Json:
    """Returns the content of a versioned file, or nothing if the file is missing or damaged."""
    try:
        content = json.loads(path.read_bytes())
    except (OSError, ValueError):
        return {}
    if not isinstance(content, dict) or "format" not in content:
        return {}
    require_known_format(content, path)
    return content


def read_task_record(run: Path) -> Json:
    """Returns task.json: the task's `assets`, the checksums of its `data`, and other facts of how it began."""
    if not {"assets", "data"} <= (record := read_json(run / "task.json")).keys():
        raise UserError(f"{run / 'task.json'} is missing or damaged")
    return upgrade_task_record(record)


def read_run(run: Path, overrides: list[str] | None = None) -> tuple[Config, Json]:
    """Returns a run's config, with the run's hold-out, and its task.json."""
    if not os.path.isfile(run / "config.yaml"):
        raise UserError(f"{run} is not a run folder: it has no config.yaml")
    record = read_task_record(run)
    layers = Layers([run / "config.yaml"], overrides or [], upgrade_setting)
    default = project_root() / "configs" / "default.yaml"
    of_project = load_config_from_yaml(default).get("wandb") if default.exists() else None
    layers.values["wandb"] = (of_project or {}) | layers.values.get("wandb", {})
    return resolve_config(layers).with_hold_out(stored_hold_out(run, record)), record


def with_remembered_size(config: Config, run: Path) -> Config:
    """Replaces train.micro_batch_size=auto by the size that the run has halved it to, if it has."""
    size = config.train.micro_batch_size == "auto" and read_json(run / "summary.json").get("micro_batch_size")
    return (
        config.model_copy(update={"train": config.train.model_copy(update={"micro_batch_size": size})})
        if size
        else config
    )


def stored_hold_out(run: Path, record: Json) -> HoldOut:
    if record["format"] >= 4:
        return HoldOut(**record["hold_out"])
    settings = stored_settings(run)
    return HoldOut(settings["seed"], settings["data.val_fraction"], by="shuffle")


def damaged_weights(run: Path, summary: Json, *names: str) -> list[Path]:
    """Returns those of a finished run's files of weights, or of the named ones, that are not as it wrote them."""
    checksums = upgrade_summary(summary, None)["checksums"]
    if url_of(run) and not names:  # which is not worth their download
        return [run / name for name in checksums if not listing(run / name)]
    files = {run / name: known for name, known in checksums.items() if name in (names or checksums)}
    return [file for file, known in files.items() if not fetch(file).is_file() or (known and sha256_of(file) != known)]
