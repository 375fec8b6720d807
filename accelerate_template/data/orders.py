"""The order in which each epoch takes its examples."""

import functools
import hashlib
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from ..errors import UserError
from ..remote import fetch
from .seeds import derive_seed, mix

LARGE = 1 << 20  # examples; from here on, a shuffle is worked out piece by piece
LONG = 100_000  # indices; from here on, a task's own order is a file that checkpoints share
PIECE = 1 << 14
Order = Any  # has a length, and gives indices for a slice


def shuffled(length: int, seed: int) -> Order:
    # RandomState, unlike numpy's newer generators, is the same in every version.
    return np.random.RandomState(seed).permutation(length) if length < LARGE else Shuffle(length, seed)


class Shuffle:
    """A random permutation that takes no memory: a Feistel network, applied again to what falls outside the range."""

    def __init__(self, length: int, seed: int) -> None:
        self.length, self.half = length, np.uint64(((length - 1).bit_length() + 1) // 2)
        self.keys = [np.uint64(derive_seed(seed, turn) << 32) for turn in range(6)]
        self._start, self._piece = 0, np.zeros(0, np.int64)

    def __len__(self) -> int:
        return self.length

    def __getitem__(self, places: slice) -> np.ndarray:
        start, end, _ = places.indices(self.length)
        if not self._start <= start <= end <= self._start + len(self._piece):
            indices = self._permute(np.arange(start, min(self.length, max(end, start + PIECE)), dtype=np.uint64))
            while len(outside := np.flatnonzero(indices >= self.length)):
                indices[outside] = self._permute(indices[outside])
            self._start, self._piece = start, indices.astype(np.int64)
        return self._piece[start - self._start : end - self._start]

    def _permute(self, numbers: np.ndarray) -> np.ndarray:
        mask = (np.uint64(1) << self.half) - np.uint64(1)
        left, right = numbers >> self.half, numbers & mask
        for key in self.keys:
            left, right = right, left ^ (mix(right + key) & mask)
        return (left << self.half) | right


class EpochOrders:
    """Each epoch's indices, drawn when its first batch is, and kept for as long as it lasts."""

    def __init__(self, draw: Callable[[int], Order]) -> None:
        self.draw = draw
        self.drawn: dict[int, Order] = {}
        self.folder = Path()  # which has the files that `load_state_dict` is told of
        self._names: dict[int, str] = {}

    @functools.cached_property
    def length(self) -> int:
        self.drawn[0] = self.draw(0)
        return len(self.drawn[0])

    def between(self, first: int, end: int) -> np.ndarray:
        """Returns the indices at these places. They may reach into the next epoch."""
        epoch, start = divmod(first, self.length)
        if start + end - first <= self.length and self.drawn.keys() == {epoch}:
            return np.asarray(self.drawn[epoch][start : start + end - first])
        epochs = range(first // self.length, (end - 1) // self.length + 1)
        if self.drawn.keys() != set(epochs):
            self.drawn = {epoch: self.drawn[epoch] if epoch in self.drawn else self._draw(epoch) for epoch in epochs}
        pieces = []
        for epoch, order in self.drawn.items():
            start = epoch * self.length
            pieces.append(order[max(0, first - start) : end - start])
        return np.concatenate(pieces)

    def _draw(self, epoch: int) -> Order:
        self._names.pop(epoch, None)
        if len(order := self.draw(epoch)) != self.length:
            raise UserError(f"epoch_order gave {len(order)} indices for epoch {epoch}, but {self.length} for epoch 0")
        return order

    def files(self) -> dict[str, np.ndarray]:
        """Returns what `state_dict` holds only the name of."""
        return {name: self.drawn[epoch] for epoch, name in self.state_dict().items() if isinstance(name, str)}

    def state_dict(self) -> dict[int, Any]:
        if self.length < LONG or isinstance(self.drawn.get(min(self.drawn, default=0)), Shuffle):
            return {epoch: order for epoch, order in self.drawn.items() if not isinstance(order, Shuffle)}
        self._names = {epoch: self._names.get(epoch) or _name_of(order) for epoch, order in self.drawn.items()}
        return dict(self._names)

    def load_state_dict(self, state: dict[int, Any]) -> None:
        orders = {
            epoch: self._read(epoch, order) if isinstance(order, str) else order for epoch, order in state.items()
        }
        self.drawn = {epoch: order for epoch, order in orders.items() if len(order) == self.length}
        self._names = {}

    def _read(self, epoch: int, name: str) -> np.ndarray:
        """If the file is lost, the task may well give the same order again."""
        file = self.folder / Path(name).name
        with suppress(OSError, ValueError, EOFError):
            if _name_of(order := np.load(fetch(file), allow_pickle=False)) == name:
                return order
        if _name_of(order := self.draw(epoch)) != name:
            raise UserError(f"{file} is missing or damaged, and epoch_order does not give this epoch's order again")
        return order


def _name_of(order: np.ndarray) -> str:
    return f"{hashlib.sha256(np.ascontiguousarray(order).data).hexdigest()[:24]}.npy"
