"""Which data, and which rows of it, the `data:` section gives to each split."""

import numpy as np

from ..config import Config
from ..utils import UserError
from ..utils.seeds import derive_seed
from .cache import remark
from .files import find_files


def held_out(rows: int, config: Config) -> np.ndarray:
    """Which rows of data.path are for validation, as a mask: none with data.val_path, or else a seeded share."""
    mask = np.zeros(rows, bool)
    if not config.data.val_path:
        if rows < 2:
            raise UserError(f"{config.data.path} has too few rows to hold some out: {rows}")
        count = min(max(1, round(rows * config.data.val_fraction)), rows - 1)
        mask[np.random.RandomState(derive_seed(config.seed, "hold-out")).permutation(rows)[:count]] = True
    return mask


def split_source(config: Config, split: str) -> str | None:
    if split == "test" and config.data.test_path:
        return _beside_training(config.data.test_path, "data.test_path")
    if split == "test":
        raise UserError("the split test needs data.test_path")
    if split not in ("train", "val"):
        raise UserError(f"this task has the splits train, val and test, but no {split}")
    if split == "val" and config.data.val_path:
        return _beside_training(config.data.val_path, "data.val_path")
    return config.data.path


def _beside_training(path: str, key: str) -> str:
    if "@" not in path and not find_files(path):
        remark(f"{key} names no split, so it is the split `train` of {path}. For another, add @validation or @test")
    return path


def split_mask(config: Config, split: str, rows: int) -> np.ndarray:
    """Which rows of `split_source` belong to the split."""
    if split == "test":
        return np.ones(rows, bool)
    mask = held_out(rows, config)
    return mask if split == "val" and not config.data.val_path else ~mask
