"""How far a run has come, and its best score so far."""

import math
import re
from typing import Any

from ..config import Config
from ..data.batches import Batch

TICKS = 10_000  # schedules see a time budget as so many steps
HIGHER_IS_BETTER = re.compile(r"^(?!.*(loss|error)).*(acc|auc|auroc|f1|r2|precision|recall|iou|psnr|bleu|reward|score)")


class Progress:
    def __init__(self, config: Config, total_examples: int | None) -> None:
        self.train = train = config.train
        self.length = train.steps or (math.ceil(total_examples / train.batch_size) if total_examples else TICKS)
        self.total_examples = total_examples  # set by train.epochs
        self.step = self.examples = 0
        self.seconds = 0.0
        self.position: Any = None  # in the data

    @property
    def done(self) -> float:
        if self.train.time:
            return min(1.0, self.seconds / self.train.time)
        return min(1.0, self.examples / self.total_examples if self.total_examples else self.step / self.length)

    @property
    def tick(self) -> float:
        """The step, as schedules see it."""
        return self.done * TICKS if self.train.time else self.step

    def advance(self, batch: Batch, seconds: float) -> None:
        self.step, self.examples = self.step + 1, self.examples + batch.size
        self.position, self.seconds = batch.position, seconds

    def is_due(self, every: int) -> bool:
        return self.step % every == 0 or self.done == 1

    def state_dict(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in ("step", "examples", "seconds", "position")}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        vars(self).update(state)


def higher_is_better(metric: str, mode: str) -> bool:
    return mode == "max" if mode in ("min", "max") else bool(HIGHER_IS_BETTER.search(metric))


class Best:
    """The best value of checkpoint.best_metric, and how many evaluations have not beaten it."""

    def __init__(self, config: Config) -> None:
        self.metric, self.patience = config.checkpoint.best_metric, config.train.patience
        self.higher = higher_is_better(self.metric or "", config.checkpoint.best_mode)
        self.value: float | None = None
        self.step = self.stale = 0

    @property
    def out_of_patience(self) -> bool:
        return self.patience is not None and self.stale >= self.patience

    def update(self, metrics: dict[str, Any], step: int) -> bool:
        """Whether this is a new best."""
        if not self.metric:
            return False
        value = metrics[self.metric]
        if math.isfinite(value) and (self.value is None or (value > self.value if self.higher else value < self.value)):
            self.value, self.step, self.stale = value, step, 0
            return True
        self.stale += 1
        return False

    def state_dict(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in ("metric", "higher", "value", "step", "stale")}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if (state["metric"], state["higher"]) == (self.metric, self.higher):
            vars(self).update(state)
