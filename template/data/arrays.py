"""Datasets that fetch a whole batch in one indexing operation."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch


class Batched(ABC):
    """A dataset without randomness, whose `__getitem__` takes an array of indices as well as one index."""

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def __getitem__(self, index: Any) -> Any: ...


class Arrays(Batched):
    """Named arrays with one row for each example, in memory or mapped."""

    def __init__(self, **arrays: Any) -> None:
        self.arrays = {name: np.asarray(array) for name, array in arrays.items()}

    def __len__(self) -> int:
        return len(next(iter(self.arrays.values())))

    def __getitem__(self, index: Any) -> dict[str, torch.Tensor]:
        return {name: torch.from_numpy(np.asarray(array.take(index, axis=0))) for name, array in self.arrays.items()}

    def identities(self) -> Iterator[bytes]:
        return (
            b"".join(np.asarray(cell).tobytes() for cell in row) for row in zip(*self.arrays.values(), strict=False)
        )
