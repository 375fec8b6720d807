"""Which path, and which rows of it, each split gets."""

import numpy as np

from ..config.schema import Config
from ..errors import UserError
from .cache import note_once
from .paths import is_hub_name
from .seeds import Seed, derive_seed


def split_source(config: Config, split: str) -> str | None:
    """Returns the path of the split "train", "val" or "test"."""
    data = config.data
    if split not in ("train", "val", "test"):
        raise UserError(f"this task has the splits train, val and test, but no {split}")
    if split == "test" and not data.test_path:
        raise UserError("the split test needs data.test_path")
    own = {"train": None, "val": data.val_path, "test": data.test_path}[split]
    if own and "@" not in own and is_hub_name(own):
        note_once(f"data.{split}_path names no split, so it is `train` of {own}. For another, add @validation or @test")
    return own or data.path


def split_mask(config: Config, split: str, rows: int) -> np.ndarray:
    """Returns which rows of `split_source` belong to the split."""
    if split == "test":
        return np.ones(rows, bool)
    mask = held_out(rows, config)
    return mask if split == "val" and not config.data.val_path else ~mask


def held_out(rows: int, config: Config) -> np.ndarray:
    """Returns which rows of data.path are for validation: none with data.val_path, or else a seeded share."""
    mask = np.zeros(rows, bool)
    if not config.data.val_path:
        if rows < 2:
            raise UserError(f"{config.data.path} has too few rows to hold some out: {rows}")
        count = min(max(1, round(rows * config.data.val_fraction)), rows - 1)
        mask[np.random.RandomState(derive_seed(config.seed, Seed.HOLD_OUT)).permutation(rows)[:count]] = True
    return mask
