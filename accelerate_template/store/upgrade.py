"""Reads what earlier releases stored. The rest of the library knows only today's format.

Each function goes by the content, as 0.3 ran old scripts, which wrote old parts into its files.
"""

import re
from pathlib import Path
from typing import Any

from torch import nn
from torch.optim import Optimizer

from ..config.schema import Data
from ..config.yaml import parse_scalar
from ..data.cache import cached_until_touched
from ..data.paths import HAS_READERS, files_checksum, hub_reader, list_files
from ..errors import UserError
from ..files import digest, sha256_of
from ..model.ddp import EARLIER_RELEASE

FORMAT = 4


def require_known_format(content: dict[str, Any], path: Path) -> None:
    if content.get("format") not in range(1, FORMAT + 1):
        raise UserError(f"{path} has format {content.get('format')}, and this version reads up to format {FORMAT}")


def upgrade_setting(text: str) -> Any:
    """Reads a value of a stored config, whose `_target_` may name what has since moved out of its module."""
    text = re.sub(r"^(\w+)\.training\.muon\.Muon$", r"\1.muon.Muon", text)
    return parse_scalar(re.sub(r"^\w+(?=\.chat\.models\.pretrained$)", "accelerate_template", text))


def upgrade_manifest(manifest: dict[str, Any]) -> dict[str, Any]:
    """Takes a checkpoint's state.json. Format 1 has one shard."""
    return {"shards": 1, "sharded": {}} | manifest


def upgrade_part(name: str, state: Any) -> Any:
    """Takes one part of a checkpoint, and fills in what it lacks."""
    match name:
        case "progress":
            return {"last_done": None, "is_pending": False} | state
        case "best":
            return {"sample": None, "data": None} | state
        case "gradients":
            of_format_1 = {"bad_phases": {"": state.get("bad_steps", 0)}, "fp16": state["loss_scale"] != 1, "names": []}
            return of_format_1 | {"overlap_obstacle": EARLIER_RELEASE} | state
        case "tracker":
            of_format_1 = {"phases": {"": state.get("means")}, "updates": {}, "has_had_items": True}
            return of_format_1 | {"norms": {}, "skipped_steps": 0, "items": None, "left_out": 0} | state
    return state


def upgrade_optimizer(saved: dict[str, Any], optimizer: Optimizer, frozen_ids: set[int]) -> dict[str, Any]:
    """Format 1 left frozen parameters, and groups of only such, out of an optimizer. State goes by position."""
    saved = {"is_scheduled": True} | saved
    if "added_groups" in saved:
        return saved
    saved["added_groups"] = []
    saved_sizes = [len(group["params"]) for group in saved["param_groups"]]
    if saved_sizes == [len(group["params"]) for group in optimizer.param_groups]:
        return saved
    parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
    positions = [position for position, parameter in enumerate(parameters) if id(parameter) not in frozen_ids]
    if len(positions) != sum(saved_sizes):
        raise ValueError("it has other parameters")
    groups, saved_groups = [], iter(saved["param_groups"])
    for group in optimizer.state_dict()["param_groups"]:
        was_saved = not set(positions).isdisjoint(group["params"])
        groups.append(next(saved_groups) | {"params": group["params"]} if was_saved else group)
    return saved | {"state": {positions[key]: value for key, value in saved["state"].items()}, "param_groups": groups}


def upgrade_task_record(record: dict[str, Any]) -> dict[str, Any]:
    """Takes a task.json. In format 1, data was drawn from the model's seed."""
    defaults = {"seeds_data": False, "draws_data": False, "data_sets_attributes": False, "examples": {}}
    return (
        defaults
        | {"frozen": None, "reference": None, "branched_from": None, "streamed": [], "first_format": record["format"]}
        | record
    )


def upgrade_summary(summary: dict[str, Any], steps: int | None) -> dict[str, Any]:
    """Takes a summary.json, or a checkpoint's progress. Format 1 does not say how much of training was done."""
    step = summary.get("step") or steps or 1
    derived = {"done": step / (steps or step), "last_done": (step - 1) / (steps or step)}
    known = {key: value for key, value in summary.items() if value is not None}
    return derived | {"checksums": {"model.safetensors": None}} | known | {"step": step}


def holds_whole_task(weights: dict[str, Any], task: nn.Module) -> bool:
    """Format 1 wrote a task's extra state, and so the whole task, into the final weights."""
    has_extra_state = "_extra_state" in weights and type(task).set_extra_state is not nn.Module.set_extra_state
    return has_extra_state and any(key.startswith("model.") for key in weights)


def data_checksums_of(record: dict[str, Any], data: Data, now: dict[str, str]) -> dict[str, str]:
    """Returns a task.json's checksums of the data. One of format 1 that still holds is given as today's."""
    saved = dict(record["data"])
    for key, path in {"data.path": data.path, "data.val_path": data.val_path}.items():
        is_streamed = data.streaming and key == "data.path"
        if record["format"] == 1 and now[key] and saved[key] != now[key]:
            saved[key] = now[key] if saved[key] in _format_1_checksums(str(path), is_streamed) else saved[key]
    return saved


def _format_1_checksums(path: str, is_streamed: bool) -> list[str]:
    """Format 1 took a folder's files of one known kind, or else all, and of the Hub the commit and not the content."""
    files, hub = list_files(path), hub_reader() if HAS_READERS else None
    if hub and not files:
        return [hub.open_dataset(path, is_streamed)._fingerprint] if not is_streamed else []
    found = [cached_until_touched(files, "0.1", lambda: digest([sha256_of(file) for file in files]))]
    for suffix in {file.suffix for file in files}:  # for a project that has no readers to say which kind it was
        found.append(files_checksum(tuple(file for file in files if file.suffix == suffix), is_streamed))
    try:
        return found + ([hub.fingerprint(path, is_streamed)] if hub else [])
    except UserError:
        return found
