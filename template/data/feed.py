"""A task's own iterable as training data."""

import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
import torch

from ..utils import UserError, is_distributed, warn
from ..utils.seeds import derive_seed, reseed
from .arrays import Batched
from .checksums import checksum
from .loader import Draw, Endless


class Feed(Endless):
    """Every process reads all items, under the same seeds and just before their step. An item that is `Batched`, such
    as `Arrays`, is a whole global batch."""

    def __init__(self, iterable: Any, reopen: Callable[[], Any], seed: int, device: torch.device) -> None:
        self.iterable, self.reopen, self.seed, self.device = iterable, reopen, seed, device
        self.has_state = hasattr(iterable, "state_dict") and hasattr(iterable, "load_state_dict")
        self.is_restored = False
        self.passes = 0

    def draws(self, size: int, position: Any) -> Iterator[Draw]:
        items, used = self._items(), position or 0
        read = used if self.is_restored else 0
        if read < used:
            warn(
                f"the training data has no state_dict and load_state_dict, so its first {used:,} examples are read "
                "again. That is exact only if they do not depend on the weights."
            )
        while True:
            reseed(derive_seed(self.seed, "feed", read), self.device)
            first = next(items)
            batch = first if isinstance(first, Batched) else [first, *itertools.islice(items, size - 1)]
            if len(batch) > size or not len(batch):
                raise UserError(f"the training data gave a batch of {len(batch)}, but train.batch_size is {size}")
            read += len(batch)
            if read > used:
                indices = np.arange(len(batch))
                if is_distributed():
                    self.checksum = checksum(batch[indices] if isinstance(batch, Batched) else batch)
                yield batch, indices, read

    def _items(self) -> Iterator[Any]:
        may_be_spent = self.is_restored
        while True:
            if hasattr(self.iterable, "set_epoch"):  # as the datasets library's streams have
                self.iterable.set_epoch(self.passes)
            is_empty = True
            for item in self.iterable:
                is_empty = False
                yield item
            if is_empty and not may_be_spent:
                raise UserError("the training data is empty; one that ends must start again in `__iter__`")
            self.passes, may_be_spent = self.passes + 1, False
            if isinstance(self.iterable, Iterator):  # a generator can be read only once
                self.iterable = self.reopen()

    def state_dict(self) -> dict[str, Any]:
        return {"passes": self.passes, "own": self.iterable.state_dict()} if self.has_state else {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if self.has_state and state:
            self.passes, self.is_restored = state["passes"], True
            self.iterable.load_state_dict(state["own"])


def is_indexed(dataset: Any) -> bool:
    has_index = hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__")
    return has_index and not isinstance(dataset, torch.utils.data.IterableDataset)


def is_iterable_only(dataset: Any) -> bool:
    return isinstance(dataset, Iterable) and not is_indexed(dataset)
