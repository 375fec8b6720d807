"""Progress and the best score, made from the whole config."""

from ...config.schema import Config
from ...step import progress
from ...step.evaluation import BestScore


class Progress(progress.Progress):
    def __init__(self, config: Config, total_examples: int | None) -> None:
        self.train = config.train
        super().__init__(config.train.steps, config.train.time, total_examples, config.train.batch_size)


class Best(BestScore):
    def __init__(self, config: Config) -> None:
        super().__init__(config.checkpoint.best_metric, config.checkpoint.best_mode, config.train.patience)
