"""Starts a launch, and afterwards leaves the process as it was, so that a notebook or a tuner can start another."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from accelerate import Accelerator

from ..config import Config
from ..data.files import looking_once
from ..data.workers import end_workers
from ..utils.seeds import keeping_generators
from .launch import Run
from .overfitting import OverfitCheck


@contextmanager
def open_run(config: Config, accelerator: Accelerator) -> Iterator[Run]:
    """Claims the run folder and builds the task with its data. Nothing is written before `Run.begin`."""
    with keeping_generators(accelerator.device), looking_once(), ExitStack() as on_exit:
        on_exit.callback(end_workers)
        yield (OverfitCheck if config.train.overfit else Run)(config, accelerator, on_exit)
