"""The evaluations of a run: which weights and which data they see, and which of them is the best."""

import copy

from torch import Tensor, nn

from ..task import Task, overrides
from ..training.best import BestScore
from ..training.evaluator import Evaluator, Results
from ..training.phases import OptimizerGroup, weights_to_use
from ..utils import WeightEMA, warn
from ..utils.seeds import derive_seed, reseed
from ..utils.weights import keeping, saved_tensors


class Scoring:
    def __init__(
        self, evaluator: Evaluator, best: BestScore, optimizers: dict[str, OptimizerGroup], ema: WeightEMA | None
    ) -> None:
        self.evaluator, self.best, self.optimizers, self.ema = evaluator, best, optimizers, ema
        self.task: Task = evaluator.task
        has_evaluated = evaluator.timer.get_time() > 0
        self.is_untried = overrides(self.task, "evaluate") and bool(evaluator.loaders) and not has_evaluated
        self.is_first = True  # in this launch

    def __call__(self, is_last: bool) -> tuple[Results, bool]:
        """The scores, and whether they are the best so far. Only the last ones are sure to be of whole splits."""
        self.is_untried, step = False, self.task.run_info.step
        self.evaluator.timer.resume()
        before = {name: each.clone() for name, each in self.evaluator.buffers.current().items() if self.is_first}
        scores = self._score(sample=True)
        self._warn_of_changed_buffers(before)
        is_best = self.best.update(numbers_of(scores), step)
        if self.evaluator.has_sample and (is_last or self.best.out_of_patience):
            scores = self._score(sample=False)
        self.evaluator.timer.pause()
        reseed(derive_seed(self.evaluator.seed, "after_eval", step), self.task.device)
        self.task.after_eval(numbers_of(scores))
        return scores, is_best

    def _score(self, sample: bool, most_batches: int | None = None) -> Results:
        with weights_to_use(self.task, self.optimizers):
            scores = self.evaluator("", sample, most_batches)
        if self.ema:
            info = self.task.run_info
            self.task.run_info = info._replace(is_ema=True)
            with self.ema.applied():
                scores |= self.evaluator("_ema", sample, most_batches)
            self.task.run_info = info
        return scores

    def _warn_of_changed_buffers(self, before: dict[str, Tensor]) -> None:
        self.is_first, now = False, self.evaluator.buffers.current()
        same = {name for name, old in before.items() if old.nan_to_num().equal(now.get(name, old).nan_to_num())}
        if names := sorted(before.keys() - same):
            warn(
                f"evaluation changes the buffer {names[0]}, so eval.every may change what is learnt. "
                "Update it only `if self.training`"
            )

    def try_out(self) -> None:
        """Shows a fault in `evaluate` now rather than at the end of a long wait. The run keeps nothing of it."""
        self.is_untried = False
        stateful = [each for each in self.task.modules() if type(each).set_extra_state is not nn.Module.set_extra_state]
        states = [copy.deepcopy(module.get_extra_state()) for module in stateful]
        with keeping(self.task, saved_tensors(self.task)):
            names = numbers_of(self._score(sample=True, most_batches=1))
        for module, state in zip(stateful, states, strict=True):
            module.set_extra_state(state)
        self.best.require_among(names)


def numbers_of(results: Results) -> dict[str, float]:
    return {key: value for key, value in results.items() if isinstance(value, float)}
