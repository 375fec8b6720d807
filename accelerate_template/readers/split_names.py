"""Files and folders that are named after a split, such as train.csv or test_set/."""

import re
from collections.abc import Iterable

from .cache import remark

SPLIT = re.compile(r"(?i)(?:.*[_ .-])?(train|val|test)(?:ing|id|idation)?(?:[_ -]?(?:set|data))?(?:[_.-]\d.*)?")


def split_of(name: str) -> str | None:
    return found[1].lower() if (found := SPLIT.fullmatch(name)) else None


def remark_merged_splits(path: object, names: Iterable[str]) -> None:
    if len(splits := sorted(set(filter(None, map(split_of, set(names)))))) > 1:
        remark(f"{path}: its parts {' and '.join(splits)} are merged. Give them as data.path and data.val_path")
