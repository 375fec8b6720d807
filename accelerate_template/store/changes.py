"""Which differences between two configs, or between their data, make another run."""

from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from ..config.loading import flat_values
from ..config.schema import FREE_KEYS, Config, Data, HoldOut
from ..console import note, warn
from ..data.parts import split_source
from ..data.paths import data_checksum, list_files, shares_rows
from ..data.shards import changed_shards, facts_of
from ..errors import UserError
from .upgrade import data_checksums_of


def current_checksums(data: Data, streamed: list[str]) -> dict[str, str]:
    """The files of a `streamed` split are not read for this."""
    return {
        "data.path": data_checksum(data.path, data.streaming or "train" in streamed),
        "data.val_path": data_checksum(data.val_path, "val" in streamed),
    }


def data_checksums(record: dict[str, Any], data: Data) -> tuple[dict[str, str], dict[str, str]]:
    """Returns those of a run's task.json, and those of the data as it is now, taken in the same way."""
    now = current_checksums(data, record["streamed"])
    return data_checksums_of(record, data, now), now


def list_changes(before: Config, now: Config, record: dict[str, Any]) -> list[str]:
    """Returns a line for each change that would alter the result. Data is compared by content, so it may move."""
    old, new = flat_values(before), flat_values(now)
    data_before, data_now = data_checksums(record, now.data)
    lines = []
    for key in old | new:
        has_other_content = key in data_now and data_before[key] != data_now[key]
        has_only_moved = data_now.get(key) and not has_other_content
        if old.get(key) != new.get(key) and not key.startswith(FREE_KEYS) and not has_only_moved:
            was, is_now = ("unset" if values.get(key) is None else values[key] for values in (old, new))
            lines.append(f"{key}: was {was}, is now {is_now}")
        elif has_other_content:
            lines.append(f"{key}: the content of {new[key]} {'changed' if data_now[key] else 'is missing'}")
            lines += [line for line in _changed_files(record) if line not in lines]
    if not before.hold_out.is_legacy and old["data.test_path"] != new["data.test_path"]:
        with suppress(UserError):  # the data may have moved
            if _count_training_files(before) != _count_training_files(now):
                lines.append("data.test_path: it now takes other files out of data.path")
    return lines


def _changed_files(record: dict[str, Any]) -> list[str]:
    """Names the first few shards that are not as the run found them."""
    known = [
        facts for sample in record["examples"].values() for facts in sample.get("shards", []) if facts[2] is not None
    ]
    now = [facts for name, *_ in known if (facts := facts_of(name, 0)).size is not None]
    return changed_shards(known, now) if known else []


def _count_training_files(config: Config) -> int:
    return len(list_files(split_source(config, "train")))


def refusal_of_changes(run: Path, changes: list[str]) -> UserError:
    advice = "Choose another run.dir or, if this is meant, add run.allow_changes=true."
    return UserError("\n  ".join([f"{run} holds a run that differs:", *changes]) + f"\n{advice}")


def inherited_hold_out(before: Config, now: Config, is_same_data: bool) -> HoldOut:
    """Returns a hold-out for weights that were trained under `before`, with nothing that they have seen."""
    theirs, fresh = before.hold_out, HoldOut(now.seed, now.data.val_fraction)
    has_same_split = is_same_data and bool(before.data.val_path) == bool(now.data.val_path)
    if has_same_split or (theirs.follows_rows and not (before.data.val_path or now.data.val_path)):
        if theirs.by and not now.data.val_path and now.data.val_fraction != theirs.fraction:
            note(f"the hold-out stays at {theirs.fraction:g}, as the weights were trained on the rest")
        if not theirs.by and not now.data.val_path and now.data.val_fraction > theirs.fraction:
            warn("data.val_fraction has grown, so the task may hold out what the weights were trained on")
        return replace(theirs, by=None) if theirs.by == "row" and not is_same_data else theirs
    if now.data.val_path or not (is_same_data or shares_rows(before.data.path, now.data.path)):
        return fresh
    obstacle = (
        f"the weights were trained on rows of {now.data.path}, and their run does not say which. "
        "So none can be held out: give data.val_path, or set eval.splits=[]"
    )
    return replace(fresh, obstacle=obstacle) if now.eval.splits else fresh
