"""Which differences between two configs, or between their data, make another run."""

from ..config.loading import flat_values
from ..config.schema import Config, Data
from ..console import warn
from ..data.paths import data_checksum

# The keys that a launch may change, as they leave the result alone.
FREE_KEYS = (
    *("run.", "log.", "eval.", "checkpoint.", "wandb.", "distributed."),
    *("data.workers", "data.worker_start", "data.test_path", "train.micro_batch_size", "train.compile"),
)


def data_checksums(data: Data) -> dict[str, str]:
    return {"data.path": data_checksum(data.path, data.streaming), "data.val_path": data_checksum(data.val_path)}


def list_changes(before: Config, now: Config, data_before: dict[str, str], data_now: dict[str, str]) -> list[str]:
    """Returns a line for each change that would alter the result. Data is compared by content, so it may move."""
    old, new = flat_values(before), flat_values(now)
    lines = []
    for key in old | new:
        has_other_content = key in data_now and data_before[key] != data_now[key]
        has_only_moved = data_now.get(key) and not has_other_content
        if old.get(key) != new.get(key) and not key.startswith(FREE_KEYS) and not has_only_moved:
            was, is_now = ("unset" if values.get(key) is None else values[key] for values in (old, new))
            lines.append(f"{key}: was {was}, is now {is_now}")
        elif has_other_content:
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
