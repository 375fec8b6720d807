"""An evaluation during training: scores the model and its EMA, notes a new best, and tells the task."""

import copy
import time

from ..data.seeds import Seed, derive_seed, reseed
from ..distributed.rendezvous import barrier
from ..model.modules import modules_with_extra_state, preserving, saved_tensors
from ..step.evaluation import Scores, numbers_of
from ..step.optimizers import evaluation_weights
from ..task import overrides
from . import checks
from .setup import Setup
from .state import Parts


class Scoring:
    """All of it is collective."""

    def __init__(self, setup: Setup, parts: Parts) -> None:
        self.setup, self.parts, self.task, self.evaluator = setup, parts, setup.task, setup.evaluator
        self.is_under_way = False
        self.is_untried = overrides(self.task, "evaluate") and not self.evaluator.seconds
        self._is_first = True  # of this launch

    def evaluate(self) -> tuple[Scores, bool]:
        """Returns the scores, and whether they are a new best. Only a run's last are sure to be of whole splits."""
        setup, evaluator, step = self.setup, self.evaluator, self.setup.progress.step
        started, best_before = time.perf_counter(), setup.best.state_dict()
        watched = evaluator.buffers.current() if self._is_first else {}
        buffers = {name: buffer.clone() for name, buffer in watched.items()}
        self._is_first, self.is_untried, self.is_under_way = False, False, True
        try:
            scores = self._score(sample=True)
            checks.warn_of_changed_buffers(buffers, evaluator.buffers.current())
            is_best = setup.best.update(numbers_of(scores), step)
            if evaluator.has_sample and setup.is_finished:
                scores = self._score(sample=False)
        except Exception:
            setup.best.load_state_dict(best_before)
            raise
        self.is_under_way = False
        evaluator.seconds += time.perf_counter() - started

        reseed(derive_seed(setup.config.seed, Seed.AFTER_EVAL, step), self.task.device)
        was_finished = setup.is_finished
        self.task.after_eval(numbers_of(scores))
        if evaluator.has_sample and setup.is_finished and not was_finished:  # by `end_run`
            scores = self._score(sample=False)
        barrier()
        return scores, is_best

    def try_early(self) -> None:
        """Shows a fault in the task's `evaluate` now, rather than after a long wait. The run keeps nothing of it."""
        self.is_untried = False
        stateful = [*modules_with_extra_state(self.task)]
        states = [copy.deepcopy(module.get_extra_state()) for module in stateful]
        link_state = self.task.run_link.state_dict()
        with preserving(self.task, saved_tensors(self.task)):
            names = numbers_of(self._score(sample=True, most_batches=1))
        for module, state in zip(stateful, states, strict=True):
            module.set_extra_state(state)
        self.task.run_link.load_state_dict(link_state)
        self.setup.best.require_among(names)

    def _score(self, sample: bool, most_batches: int | None = None) -> Scores:
        evaluator, info = self.evaluator, self.task.run_info
        with evaluation_weights(self.task, self.parts.optimizers):
            scores = evaluator.score("", sample, most_batches)
        if self.parts.ema:
            self.task.run_info = info._replace(is_ema=True)
            with self.parts.ema.applied():
                scores |= evaluator.score("_ema", sample, most_batches)
            self.task.run_info = info
        return scores
