"""Which changes to its config and its data a run can take and still be the same run."""

from typing import Any

from ..config import Config, flatten
from ..data.fingerprints import has_changed
from ..utils import warn

FREE_SECTIONS = ("run.", "log.", "eval.", "checkpoint.", "wandb.", "distributed.")
FREE_OF_DATA = ("data.workers", "data.worker_start", "data.test_path")
FREE = (*FREE_SECTIONS, *FREE_OF_DATA, "train.micro_batch_size", "train.compile")


def changes(before: Config, now: Config, data_before: dict[str, str], data_now: dict[str, str]) -> list[str]:
    """A line for each change that would alter the result. Data is compared by content, so it may move."""
    old, new = (flatten(config.model_dump(mode="json")) for config in (before, now))
    lines = []
    for key in old | new:
        is_data = key in ("data.path", "data.val_path")
        is_other_data = is_data and has_changed(key, data_before, data_now)
        is_same_data = is_data and data_now[key] and not is_other_data
        if old.get(key) != new.get(key) and not key.startswith(FREE) and not is_same_data:
            lines.append(f"{key}: was {_shown(old, key)}, is now {_shown(new, key)}")
        elif is_other_data:
            lines.append(f"{key}: the content of {new[key]} {'changed' if data_now[key] else 'is missing'}")
    return lines


def warn_of_a_new_split(before: Config, now: Config, is_other_data: bool = False) -> None:
    """`is_other_data` tells that data.path has other content, which may be the old rows and some more."""
    is_new_draw = (now.seed, now.data.val_fraction) != (before.seed, before.data.val_fraction)
    if not now.data.val_path and (is_other_data or (is_new_draw and now.data.path == before.data.path)):
        cause = "the content of data.path" if is_other_data else "seed or data.val_fraction"
        warn(
            f"{cause} changed, so the hold-out has moved, and may hold rows that the weights were trained on. "
            "To keep it fixed, use data.val_path"
        )


def _shown(values: dict[str, Any], key: str) -> str:
    return "unset" if values.get(key) is None else str(values[key])
