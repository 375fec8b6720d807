"""An evaluation during training: scores the model and its EMA, notes a new best, and tells the task."""

import copy
import time
from collections.abc import Callable

from torch import nn

from ..data.seeds import Seed, derive_seed, reseed
from ..distributed.agreement import begin_stage, require_on_all
from ..distributed.group import all_reduce_numbers
from ..distributed.rendezvous import barrier
from ..distributed.stopping import StopRequest
from ..model.frozen import preserving, saved_tensors
from ..model.modules import modules_with_extra_state
from ..step.evaluation import Scores, numbers_of
from ..step.evaluation_weights import evaluation_weights
from ..step.kept import Kept
from ..task import overrides
from . import checks
from .setup import Setup
from .state import Parts


class CutShort(Exception):
    """A stop signal came during an evaluation."""


class Scoring:
    """All of it is collective."""

    def __init__(self, setup: Setup, parts: Parts, kept: Kept) -> None:
        self.setup, self.parts, self.task, self.evaluator = setup, parts, setup.task, setup.evaluator
        self.has_objects = not all(isinstance(item, nn.Module) for item in kept.objects().values())
        self.is_under_way = False
        self.on_begin: Callable[[], None] = lambda: None
        self.is_untried = overrides(self.task, "evaluate") and not self.evaluator.seconds and not self.has_objects
        self._is_first = True  # of this launch

    def evaluate(self, stop: StopRequest | None) -> tuple[Scores, bool]:
        """Returns the scores, and whether they are a new best. Only a run's last are sure to be of whole splits."""

        def look_for_a_stop() -> None:
            if all_reduce_numbers([stop is not None and stop.was_signalled])[0]:
                raise CutShort

        begin_stage()
        self.on_begin()
        best, started = self.setup.best, time.perf_counter()
        best_before, self.is_untried, self.is_under_way = best.state_dict(), False, True
        if not (self.has_objects or [*modules_with_extra_state(self.task)]):  # which half an evaluation may have moved
            self.evaluator.before_batch = look_for_a_stop
        try:
            result = self._evaluate()
        except Exception as error:
            best.load_state_dict(best_before)
            self.is_under_way = not isinstance(error, CutShort)
            raise
        self.is_under_way = False
        self.evaluator.seconds += time.perf_counter() - started
        return result

    def _evaluate(self) -> tuple[Scores, bool]:
        setup, evaluator, step = self.setup, self.evaluator, self.setup.progress.step
        watched = evaluator.buffers.current() if self._is_first else {}
        buffers, self._is_first = {name: buffer.clone() for name, buffer in watched.items()}, False
        scores = self._score(sample=True)
        checks.warn_of_changed_buffers(buffers, evaluator.buffers.current())
        is_best = setup.best.update(numbers_of(scores), step)
        if evaluator.has_sample and setup.is_finished:
            scores = self._score(sample=False)

        evaluator.before_batch = lambda: None  # the task will have acted on it
        reseed(derive_seed(setup.config.seed, Seed.AFTER_EVAL, step), self.task.device)
        was_finished = setup.is_finished
        self.task.after_eval(numbers_of(scores))
        if self.task.run_link.wants_to_end:
            require_on_all("end_run")
        barrier()
        if evaluator.has_sample and setup.is_finished and not was_finished:
            scores = self._score(sample=False)
        return scores, is_best

    def try_early(self) -> None:
        """Shows a fault in the task's `evaluate` now, rather than after a long wait. The run keeps nothing of it."""
        self.is_untried = False
        begin_stage()
        self.on_begin()
        self.is_under_way = True
        stateful = [*modules_with_extra_state(self.task)]
        states = [copy.deepcopy(module.get_extra_state()) for module in stateful]
        link_state = self.task.run_link.state_dict()
        with preserving(self.task, saved_tensors(self.task)):
            names = numbers_of(self._score(sample=True, most_batches=1))
        for module, state in zip(stateful, states, strict=True):
            module.set_extra_state(state)
        self.task.run_link.load_state_dict(link_state)
        self.is_under_way = False
        self.setup.best.require_among(names)

    def _score(self, sample: bool, most_batches: int | None = None) -> Scores:
        evaluator, info = self.evaluator, self.task.run_info
        with evaluation_weights(self.task, self.parts.optimizers):
            scores = evaluator.score("", sample, most_batches)
        if self.parts.ema:
            self.task.run_info = info._replace(is_ema=True)
            try:
                with self.parts.ema.applied():
                    scores |= evaluator.score("_ema", sample, most_batches)
            finally:
                self.task.run_info = info
        return scores
