"""The gradient's norm, and clipping to a fixed or a learnt threshold."""

import math
from collections import deque
from collections.abc import Iterable
from typing import Any, Protocol

import numpy as np
import torch
import torch.distributed as dist
from sortedcontainers import SortedList
from torch import Tensor

from .shards import is_sharded, local_part, replicas_of

MIN_HISTORY = 10


class HasParameters(Protocol):
    def parameters(self) -> Iterable[Tensor]: ...


def local_gradients(parameters: Iterable[Tensor]) -> list[Tensor]:
    """The numbers of the gradients that this process holds, as dense tensors to read or scale in place."""
    found = []
    for parameter in parameters:
        if (gradient := parameter.grad) is None:
            continue
        if gradient.is_sparse:
            parameter.grad = gradient.coalesce()
            found.append(parameter.grad.values())
        else:
            found.append(local_part(gradient))
    return found


def total_norm(tensors: list[Tensor]) -> Tensor:
    if not tensors:
        return torch.zeros(())
    return torch.linalg.vector_norm(torch.stack(torch._foreach_norm(tensors)))


def get_grad_norm(model: HasParameters) -> Tensor:
    """The L2 norm of all gradients together, over all processes if the model is sharded."""
    parameters = list(model.parameters())
    norm = total_norm(local_gradients(parameters))
    if (sharded := next(filter(is_sharded, parameters), None)) is not None:
        dist.all_reduce(norm.square_().div_(replicas_of(sharded)))
        norm.sqrt_()
    return norm


class GradClipper:
    """Clips to `max_norm`, or not at all if that is None."""

    def __init__(self, model: HasParameters, max_norm: float | None) -> None:
        self.model, self.max_norm = model, max_norm

    @property
    def parameters(self) -> list[Tensor]:
        return list(self.model.parameters())

    def clip_gradients(self, norm: float | None = None) -> float | None:
        """Returns the threshold, or None if there is none. Pass `norm` if you have it, to save computing it."""
        norm = get_grad_norm(self.model).item() if norm is None else norm
        threshold = self._threshold(norm) if math.isfinite(norm) else None
        if threshold is not None and norm > threshold:
            torch._foreach_mul_(local_gradients(self.parameters), threshold / (norm + 1e-6))
        return threshold

    def _threshold(self, norm: float) -> float | None:
        return self.max_norm

    def state_dict(self) -> dict[str, Any]:
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        pass


class AutoGradClipper(GradClipper):
    """AutoClip (Seetharaman et al., 2020): clips to a percentile of the norms so far, this step's included."""

    def __init__(self, model: HasParameters, clip_percentile: float = 10, history_length: int = 1_000_000) -> None:
        if not 0 <= clip_percentile <= 100 or history_length < 1:
            raise ValueError("clip_percentile must be from 0 to 100, and history_length at least 1")
        super().__init__(model, None)
        self.clip_percentile = clip_percentile
        self.history: deque[float] = deque(maxlen=history_length)
        self._sorted = SortedList()

    def _threshold(self, norm: float) -> float | None:
        if norm > 0:  # steps without a gradient would pull the threshold to 0, which erases that of the others
            if len(self.history) == self.history.maxlen:
                self._sorted.remove(self.history[0])
            self.history.append(norm)
            self._sorted.add(norm)
        count = len(self.history)
        if count < min(MIN_HISTORY, self.history.maxlen or 0):
            return None
        index, share = divmod((count - 1) * (self.clip_percentile / 100), 1)
        nearest = self._sorted[int(index) : int(index) + 2]
        low, high = nearest[0], nearest[-1]
        # Interpolating from the nearer end gives numpy.percentile to the last bit.
        return low + (high - low) * share if share < 0.5 else high - (high - low) * (1 - share)

    def state_dict(self) -> dict[str, Any]:
        return {"history": torch.from_numpy(np.fromiter(self.history, np.float64, len(self.history)))}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.history.clear()
        self.history.extend(filter(None, state["history"].tolist()) if state else [])
        self._sorted = SortedList(self.history)
