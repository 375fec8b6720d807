"""A task's optimizers as one."""

from collections.abc import Callable
from typing import Any

from torch import nn

from ...config.schema import Schedule
from ...step.optimizers import PhaseOptimizer, build_optimizer
from ..v0_2 import build_schedule
from .batches import refuse

__all__ = ["Optimizers", "build_optimizer"]


class Optimizers(PhaseOptimizer):
    def __init__(self, optimizers: list[Any]) -> None:
        if isinstance(optimizers, dict):
            raise refuse(f"phases ({', '.join(optimizers)})")
        super().__init__(optimizers, nn.Module())
        self.lr = self.param_groups[0]["lr"]

    def schedule(self, config: Schedule, steps: int) -> Callable[[float], None]:
        return build_schedule(config, {"": self}, steps)
