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

MIN_HISTORY = 10


class HasParameters(Protocol):
    def parameters(self) -> Iterable[Tensor]: ...


def get_grad_norm(model: HasParameters) -> Tensor:
    """Returns the L2 norm of all gradients together. Under FSDP, every process must call it."""
    parameters: list[Any] = list(model.parameters())
    gradients = _gradients(parameters)
    norm = torch.linalg.vector_norm(torch.stack(torch._foreach_norm(gradients))) if gradients else torch.zeros(())
    if mesh := next((weight.device_mesh for weight in parameters if hasattr(weight, "device_mesh")), None):
        dist.all_reduce(norm.square_(), group=mesh.get_group(mesh.ndim - 1))  # over the shards of one replica
        norm.sqrt_()
    return norm


def _gradients(parameters: Iterable[Any]) -> list[Tensor]:
    """Returns the gradients' numbers that this process holds, as dense tensors to read or scale in place."""
    found = []
    for parameter in parameters:
        if (gradient := parameter.grad) is None:
            continue
        if gradient.is_sparse:
            parameter.grad = gradient.coalesce()
            found.append(parameter.grad.values())
        else:
            found.append(gradient.to_local() if hasattr(gradient, "to_local") else gradient)
    return found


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
            torch._foreach_mul_(_gradients(self.parameters), threshold / (norm + 1e-6))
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
        from_the_end = int(index) - count  # where a high percentile is found without a search
        low, high = self._sorted[from_the_end], self._sorted[min(from_the_end + 1, -1)]
        # Interpolating from the nearer end gives numpy.percentile to the last bit.
        return low + (high - low) * share if share < 0.5 else high - (high - low) * (1 - share)

    def state_dict(self) -> dict[str, Any]:
        return {"history": torch.from_numpy(np.fromiter(self.history, np.float64, len(self.history)))}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.history.clear()
        self.history.extend(filter(None, state["history"].tolist()) if state else [])
        self._sorted = SortedList(self.history)
