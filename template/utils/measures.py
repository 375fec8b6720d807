"""Averages over steps and over processes, and a model's size."""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from .processes import sum_over_processes


class AverageMeter:
    """A running mean. Tensors stay on their device, without their graph."""

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self.val: Any = 0.0
        self.sum: Any = 0.0
        self.count: Any = 0

    def update(self, val: Tensor | float, n: Tensor | float = 1) -> None:
        if isinstance(val, Tensor):
            val = val.detach().to(torch.promote_types(val.dtype, torch.float32))
        self.val, self.sum, self.count = val, self.sum + val * n, self.count + n

    @property
    def avg(self) -> Any:
        return self.sum / self.count if isinstance(self.count, Tensor) or self.count else 0.0

    def state_dict(self) -> dict[str, Any]:
        return {"val": self.val, "sum": self.sum, "count": self.count}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.val, self.sum, self.count = state["val"], state["sum"], state["count"]


def reduce_loss(
    losses: Mapping[str, Tensor | float], counts: Mapping[str, Tensor | float] | Tensor | float = 1
) -> dict[str, float]:
    """Each mean averaged over all processes in one collective, weighted by its count, or by one count for all."""
    keys = sorted(losses)
    weights = [counts.get(key, 1) if isinstance(counts, Mapping) else counts for key in keys]
    # The mean of nothing is NaN, and must not spoil the other processes' means.
    totals = [
        torch.where(torch.as_tensor(weight) > 0, losses[key] * weight, 0)
        if isinstance(losses[key], Tensor) or isinstance(weight, Tensor)
        else (losses[key] * weight if weight else 0.0)
        for key, weight in zip(keys, weights, strict=True)
    ]
    sums = sum_over_processes([*totals, *weights])
    return {key: sums[i] / sums[len(keys) + i] if sums[len(keys) + i] else math.nan for i, key in enumerate(keys)}


def get_param_count(model: nn.Module, trainable_only: bool = False) -> int:
    return sum(parameter.numel() for parameter in model.parameters() if parameter.requires_grad or not trainable_only)
