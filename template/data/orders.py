"""The order in which a run sees a dataset."""

import functools
from collections.abc import Callable

import numpy as np

from ..utils import UserError


class Orders:
    """Each epoch's indices, drawn when its first batch is, and kept for as long as it lasts."""

    def __init__(self, draw: Callable[[int], np.ndarray]) -> None:
        self.draw = draw
        self.drawn: dict[int, np.ndarray] = {}

    @functools.cached_property
    def length(self) -> int:
        self.drawn[0] = self.draw(0)
        return len(self.drawn[0])

    def between(self, first: int, end: int) -> np.ndarray:
        """The indices at these places in the run. They may reach into the next epoch."""
        epochs = range(first // self.length, (end - 1) // self.length + 1)
        if self.drawn.keys() != set(epochs):
            self.drawn = {epoch: self.drawn[epoch] if epoch in self.drawn else self._draw(epoch) for epoch in epochs}
        pieces = [
            order[max(0, first - epoch * self.length) : end - epoch * self.length]
            for epoch, order in self.drawn.items()
        ]
        return pieces[0] if len(pieces) == 1 else np.concatenate(pieces)

    def _draw(self, epoch: int) -> np.ndarray:
        if len(order := self.draw(epoch)) != self.length:
            raise UserError(f"epoch_order gave {len(order)} indices for epoch {epoch}, but {self.length} for epoch 0")
        return order

    def state_dict(self) -> dict[int, np.ndarray]:
        return dict(list(self.drawn.items())[-1:])

    def load_state_dict(self, state: dict[int, np.ndarray]) -> None:
        self.drawn = {epoch: order for epoch, order in state.items() if len(order) == self.length}
