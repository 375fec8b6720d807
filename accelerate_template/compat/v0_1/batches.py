"""A split's loader, made from the task."""

import math

import numpy as np

from ...config.loading import flat_values
from ...config.schema import Config
from ...data.datasets import Endless, Rollouts, is_iterable_only
from ...data.loader import Loader, LoaderSettings
from ...data.splits import epoch_order
from ...errors import UserError
from ...task import Task, overrides

NEW_KEYS = {  # and their values when unused
    "checkpoint.every_time": None,
    "checkpoint.keep_every": None,
    "data.test_path": None,
    "data.worker_start": "auto",
    "distributed.overlap": "auto",
    "distributed.reduce_dtype": "fp32",
    "distributed.replicas": 1,
    "eval.batch_size": None,
    "eval.max_examples": None,
    "eval.splits": ["val"],
    "log.layers": False,
    "log.trackers": [],
    "run.branch_from": None,
    "run.replay": None,
    "train.decay_all": False,
    "train.rollouts": None,
}


def refuse(what: str) -> UserError:
    return UserError(f"this train.py is that of release 0.1, which does not know {what}: use today's")


def _refuse_new_keys(config: Config) -> None:
    values = flat_values(config)
    for key, unused in NEW_KEYS.items():
        if values[key] != unused:
            raise refuse(key)
    if config.schedule.kind not in ("cosine", "wsd"):
        raise refuse(f"schedule.kind={config.schedule.kind}")


class Batches(Loader):
    def __init__(self, task: Task, split: str) -> None:
        self.task, self.split, self.config = task, split, (config := task.config)
        if is_training := split == "train":
            _refuse_new_keys(config)
            if overrides(task, "after_eval"):
                raise refuse("after_eval")
        dataset, epochs = task.dataset(split), config.train.epochs if is_training else 1
        self.total: int | None = None  # examples to load; None is without end
        if isinstance(dataset, Endless):
            if epochs:
                raise UserError("a stream has no known length: use train.steps or train.time, not train.epochs")
        elif isinstance(dataset, Rollouts | None) or (is_iterable_only(dataset) and not hasattr(dataset, "__len__")):
            raise refuse("data without a length")
        elif is_training and config.data.streaming:
            raise UserError(f"{type(task).__name__} does not stream: leave out data.streaming")
        elif len(dataset) == 0:
            raise UserError(f"the {split} data is empty")
        elif epochs:
            is_ordered = is_training and overrides(task, "epoch_order")
            self.total = math.ceil(
                epochs * len(epoch_order(task, len(dataset), config.seed, 0) if is_ordered else dataset)
            )

        def order(epoch: int) -> np.ndarray:
            return epoch_order(task, len(dataset), config.seed, epoch) if is_training else np.arange(len(dataset))

        sizes = config.train.batch_size, config.train.micro_batch_size
        settings = LoaderSettings(config.seed, split, *sizes, config.data.workers, self.total)
        super().__init__(dataset, settings, task.collate if overrides(task, "collate") else None, order)
