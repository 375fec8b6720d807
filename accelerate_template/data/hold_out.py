"""Which rows are held out for validation.

Each row has a key, which is a hash of its inputs and the seed, and is held out if that is below the run's threshold.
So equal inputs stay together, and no row changes sides when others come, go or move.
"""

import hashlib
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import torch

from ..config.schema import Config, HoldOut
from ..errors import UserError
from .parts import own_source
from .seeds import Seed, derive_seed, mix

FEWEST_INPUTS = 100  # with fewer different ones, a split by inputs would leave whole cases out of training


def split_mask(config: Config, split: str, rows: Any) -> np.ndarray:
    """Returns which rows of `split_source` belong to the split.

    `rows` has each row's inputs, without its target, as an array or a list. Given a count, it goes by their numbers.
    """
    is_count = isinstance(rows, int | np.integer)
    if split == "test" or own_source(config, "val"):
        return np.ones(rows if is_count else len(rows), bool)
    mask = held_out(config.hold_out, np.arange(rows) if is_count else rows, str(config.data.path))
    return mask if split == "val" else ~mask


def held_out(hold_out: HoldOut, rows: Any, path: str, follows_rows: bool = True) -> np.ndarray:
    """The first call chooses the threshold. `follows_rows` is false if these are only some of the data's rows."""
    if hold_out.obstacle:
        raise UserError(hold_out.obstacle)
    if hold_out.threshold is None and len(rows) < 2:
        raise UserError(f"{path} has too few rows to hold some out: {len(rows)}")
    wanted = min(max(1, round(len(rows) * hold_out.fraction)), len(rows) - 1)
    if hold_out.is_legacy:
        order = np.random.RandomState(derive_seed(hold_out.seed, Seed.HOLD_OUT)).permutation(len(rows))
        return np.argsort(order) < wanted
    keys = mix(mix(digests_of(rows)) + np.uint64(derive_seed(hold_out.seed, Seed.HOLD_OUT)))
    if hold_out.by not in ("inputs", "row"):
        hold_out.by = "inputs" if len(np.unique(keys)) >= FEWEST_INPUTS else "row"
    if hold_out.by == "row":
        keys = _told_apart(keys)
    if hold_out.threshold is None:
        different, counts = np.unique(keys, return_counts=True)
        last = np.abs(counts.cumsum()[:-1] - wanted).argmin()
        hold_out.threshold, hold_out.follows_rows = (
            (int(different[last]) + int(different[last + 1]) + 1) // 2,
            follows_rows,
        )
    return keys < np.uint64(hold_out.threshold)


def start_of_hold_out(config: Config, length: int) -> int:
    """For one long text, whose end is held out."""
    if config.hold_out.obstacle:
        raise UserError(config.hold_out.obstacle)
    config.hold_out.by = config.hold_out.by or "end"
    return int(length * (1 - config.hold_out.fraction))


def digests_of(rows: Any) -> np.ndarray:
    """Returns a number for each row that tells it from other rows. Whole numbers stand for themselves."""
    rows = rows.to_numpy() if hasattr(rows, "to_numpy") else rows  # a data frame would give its columns' names
    if isinstance(rows, np.ndarray) and rows.ndim == 1 and rows.dtype.kind in "iu":
        return rows.astype(np.uint64)
    return np.fromiter(map(digest_of, rows), np.uint64)


def digest_of(inputs: Any) -> int:
    return int.from_bytes(hashlib.blake2b(b"\0".join(_as_bytes(inputs)), digest_size=8).digest())


def _as_bytes(value: Any) -> Iterable[bytes]:
    if isinstance(value, Mapping):
        value = [[key, value[key]] for key in sorted(value, key=str)]
    if torch.is_tensor(value):
        value = value.detach().cpu().double().numpy() if value.is_floating_point() else value.cpu().numpy()
    if hasattr(value, "__array_interface__") and not isinstance(value, str | bytes):
        value = np.asarray(value)
        if value.dtype.kind in "biuf":  # adding 0 turns -0.0 into 0.0, and the type must not count
            return [(value if value.dtype == np.uint8 else value.astype(np.float64) + 0.0).tobytes()]
        value = value.tolist()
    if isinstance(value, list | tuple):
        return [piece for item in value for piece in _as_bytes(item)] + [b"]"]
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    if type(value).__repr__ is object.__repr__:  # which would give its address
        raise UserError(f"split_mask takes rows of numbers, text and arrays, but not a {type(value).__name__}")
    return [value if isinstance(value, bytes) else str(value).encode(errors="replace")]


def _told_apart(keys: np.ndarray) -> np.ndarray:
    """Gives each repeat of a key another one, by how many came before it."""
    order = np.argsort(keys, kind="stable")
    repeats = np.empty(len(keys), np.uint64)
    repeats[order] = np.arange(len(keys)) - np.searchsorted(keys[order], keys[order])
    return np.where(repeats > 0, mix(keys + repeats), keys)
