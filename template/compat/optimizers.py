"""A task's optimizers as one."""

from typing import Any

from torch import nn

from ..config.schema import Schedule
from ..optimizer import build_optimizer
from ..training.phases import OptimizerGroup
from ..training.rates import build_schedule
from ..utils.schedules import Adjust
from .batches import refuse

__all__ = ["Optimizers", "build_optimizer"]


class Optimizers(OptimizerGroup):
    def __init__(self, optimizers: list[Any]) -> None:
        if isinstance(optimizers, dict):
            raise refuse(f"phases ({', '.join(optimizers)})")
        super().__init__(optimizers, nn.Module())
        self.lr = self.param_groups[0]["lr"]

    def schedule(self, config: Schedule, steps: int) -> Adjust:
        return build_schedule(config, {"": self}, steps)
