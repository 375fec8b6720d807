"""A few numbers about a dataset, by which a later launch notices that a task's own data has changed."""

import math
from typing import Any

import numpy as np
import torch
from torch.utils.data import TensorDataset

from ..console import warn
from .datasets import Arrays, checksum, is_indexed, leaves_of
from .seeds import reseed

MOST_ROWS = 100_000  # of data that is quick to read; of other data, eight examples are read
ROUNDING = 1e-5  # as a share of the numbers' norm


def samples_of(datasets: dict[str, Any]) -> dict[str, dict[str, Any]]:
    return {split: _sample_of(dataset, split) for split, dataset in datasets.items() if is_indexed(dataset)}


def _sample_of(dataset: Any, split: str) -> dict[str, Any]:
    def example(index: int) -> Any:
        reseed(0)
        return dataset[index]

    if not (length := len(dataset)):
        return {"length": 0, "checksum": None}
    if len({checksum(example(0)) for _ in range(6)}) > 1:  # so often that a coin flip shows too
        warn(
            f"the {split} dataset has its own generator: an example differs when it is fetched again under one seed. "
            "Workers would repeat its draws, and a resume replay them. Draw from torch, np.random or random themselves."
        )
        return {"length": length, "checksum": None}
    some = [example((length - 1) * place // 7) for place in range(8)]
    exact, sums = _measure([some, _all_at_once(dataset)])
    return {"length": length, "checksum": checksum(list(map(checksum, some))), "exact": exact, "sums": sums}


def _all_at_once(dataset: Any) -> Any:
    """Returns evenly spaced rows of a dataset that only looks them up, and so all rows of a small one."""
    if type(dataset) not in (Arrays, TensorDataset, list):
        return None
    row_size = 1 + sum(map(math.prod, (np.shape(leaf) for leaf in leaves_of(dataset[0]))))
    rows = np.arange(0, len(dataset), math.ceil(len(dataset) / min(MOST_ROWS, 1 + 10**7 // row_size)))
    return [dataset[row] for row in rows[:: 1 + len(rows) // 5000]] if type(dataset) is list else dataset[rows]


def _measure(value: Any) -> tuple[int, list[float]]:
    """Returns a checksum of all but the floats. Another processor may round those otherwise, so they are summed."""
    exact, floats = 0, [np.zeros(0)]
    for leaf in leaves_of(value):
        if torch.is_tensor(leaf) and leaf.is_floating_point():
            floats.append(leaf.detach().to_dense().cpu().double().numpy().ravel())
        elif isinstance(leaf, float) or (isinstance(leaf, np.ndarray | np.generic) and leaf.dtype.kind == "f"):
            floats.append(np.ravel(leaf).astype(float))
        else:
            exact = checksum(leaf, exact)
    numbers = np.nan_to_num(np.concatenate(floats), nan=1, posinf=2, neginf=3)
    terms = np.arcsinh(numbers) * np.random.RandomState(0).standard_normal(len(numbers))  # so that order counts
    return exact, [float(terms.sum()), float(np.linalg.norm(terms))]


def other_examples(before: dict[str, Any], now: dict[str, Any]) -> list[str]:
    """Takes the samples of two launches, and says how the data that a run trains and validates on has changed."""
    changes = []
    for split in [split for split in ("train", "val") if split in before and split in now]:
        old, new = before[split], now[split]
        if old["length"] != new["length"]:
            changes.append(f"the {split} dataset had {old['length']:,} examples, and now has {new['length']:,}")
        elif "sums" in old and "sums" in new:
            (total, size), (new_total, _) = old["sums"], new["sums"]
            if old["exact"] != new["exact"] or abs(total - new_total) > ROUNDING * size:
                changes.append(f"the {split} dataset has other examples")
        elif old["checksum"] != new["checksum"]:  # up to format 3 there are no sums, and so rounding counts too
            warn(f"the {split} dataset has other examples than in the last launch, or they are rounded otherwise")
    return changes
