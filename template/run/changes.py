"""Which changes to its config and its data a run can take and still be the same run."""

from typing import Any

from ..config import Config, flatten
from ..utils import warn

FREE_SECTIONS = ("run.", "log.", "eval.", "checkpoint.", "wandb.", "distributed.")
FREE = (*FREE_SECTIONS, "train.micro_batch_size", "train.compile", "data.workers", "data.test_path")


def changes(before: Config, now: Config, data_before: dict[str, str], data_now: dict[str, str]) -> list[str]:
    """A line for each change that would alter the result. Data is compared by content, so it may move."""
    old, new = (flatten(config.model_dump(mode="json")) for config in (before, now))
    lines = []
    for key in old | new:
        same_content = data_now.get(key) and data_now[key] == data_before.get(key)
        if old.get(key) != new.get(key) and not key.startswith(FREE) and not same_content:
            lines.append(f"{key}: was {_shown(old, key)}, is now {_shown(new, key)}")
        elif data_now.get(key) != data_before.get(key):
            was, is_now = (f"checksum {data[key][:8]}" if data[key] else "missing" for data in (data_before, data_now))
            lines.append(f"{key}: the content of {new[key]} changed: was {was}, is now {is_now}")
    return lines


def warn_of_a_new_split(before: Config, now: Config) -> None:
    is_held_out = now.data.path == before.data.path and not now.data.val_path
    if is_held_out and (now.seed, now.data.val_fraction) != (before.seed, before.data.val_fraction):
        warn("seed or data.val_fraction changed, so the held-out data may hold rows that the weights were trained on")


def _shown(values: dict[str, Any], key: str) -> str:
    return "unset" if values.get(key) is None else str(values[key])
