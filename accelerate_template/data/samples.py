"""A few numbers about a dataset, by which a later launch notices that a task's own data has changed."""

import functools
import math
import os
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from torch.utils.data import TensorDataset

from ..console import warn
from ..distributed.rendezvous import run_on_each, run_on_main
from ..errors import UserError
from ..files import digest
from .datasets import Arrays, Rollouts, checksum, is_indexed, leaves_of
from .seeds import reseed
from .shards import ShardFacts, Shards, changed_shards, sources_of

MOST_ROWS = 100_000  # of data that is quick to read; of other data, eight examples are read
ROUNDING = 1e-5  # as a share of the numbers' norm


def is_streamed(dataset: object) -> bool:
    sources = sources_of(dataset, "").values()
    return not all(source is None or is_indexed(source) or isinstance(source, Rollouts) for source in sources)


def _all_sources(datasets: dict[str, Any]) -> dict[str, Any]:
    return {name: source for split, dataset in datasets.items() for name, source in sources_of(dataset, split).items()}


def look_at_shards(datasets: dict[str, Any]) -> None:
    """Lets rank 0 look at the files for all. Collective."""
    for name, source in _all_sources(datasets).items():
        if isinstance(source, Shards):
            names = digest([os.path.basename(source.name(number)) for number in range(len(source.shards))])
            if len(set(run_on_each(functools.partial(str, names)))) > 1:
                raise UserError(f"the processes have different lists of {name} shards. Give all the whole list, sorted")
            source.facts = [ShardFacts(*facts) for facts in run_on_main(functools.partial(getattr, source, "facts"))]


def samples_of(datasets: dict[str, Any]) -> dict[str, dict[str, Any]]:
    samples: dict[str, dict[str, Any]] = {}
    for name, source in _all_sources(datasets).items():
        if isinstance(source, Shards):
            checksum = digest([facts[1:] for facts in source.facts])
            samples[name] = {"length": len(source.facts), "checksum": checksum, "shards": source.facts}
        elif is_indexed(source):
            samples[name] = _sample_of(source, name)
    return samples


def _sample_of(dataset: Any, split: str) -> dict[str, Any]:
    def example(index: int) -> Any:
        reseed(0)
        with suppress(Exception):  # the step that needs it will name it, or leave it out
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


def other_examples(before: dict[str, Any], now: dict[str, Any], has_moved: bool = False) -> list[str]:
    """Takes the samples of two launches, and says how the data that a run trains and validates on has changed."""
    changes = []
    for split in [split for split in before if split in now and split.partition("/")[0] in ("train", "val")]:
        old, new = before[split], now[split]
        if "shards" in old and "shards" in new:
            changes += changed_shards(old["shards"], new["shards"])
        elif has_moved:  # an example may hold the name of its file
            continue
        elif old["length"] != new["length"]:
            changes.append(f"the {split} dataset had {old['length']:,} examples, and now has {new['length']:,}")
        elif "sums" in old and "sums" in new:
            (total, size), (new_total, _) = old["sums"], new["sums"]
            if old["exact"] != new["exact"] or abs(total - new_total) > ROUNDING * size:
                changes.append(f"the {split} dataset has other examples")
        elif old["checksum"] != new["checksum"]:  # up to format 3 there are no sums, and so rounding counts too
            warn(f"the {split} dataset has other examples than in the last launch, or they are rounded otherwise")
    return changes
