"""Progress and the best score, made from the whole config."""

from ..config import Config
from ..training.best import BestScore, higher_is_better
from ..training.budget import TICKS, RunProgress

__all__ = ["TICKS", "Best", "Progress", "higher_is_better"]


class Progress(RunProgress):
    def __init__(self, config: Config, total_examples: int | None) -> None:
        self.train = config.train
        super().__init__(config.train.steps, config.train.time, total_examples, config.train.batch_size)


class Best(BestScore):
    def __init__(self, config: Config) -> None:
        super().__init__(config.checkpoint.best_metric, config.checkpoint.best_mode, config.train.patience)
