"""Sees which calls train.py makes in a run's first step, so that an edit leaves none out silently."""

import functools
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from typing import Any, NoReturn

from torch import nn
from torch.autograd.graph import get_gradient_edge

from ..console import warn
from ..distributed.fsdp import is_sharded
from ..errors import UserError
from ..step.gradients import GradientAccumulator, StepResult
from ..step.optimizers import PhaseOptimizer
from ..task import overrides
from .setup import Setup
from .state import Parts

STRAY_BACKWARD = (
    "a backward pass did not start from the loss of run.loss, so its gradient is not weighed by its share of the "
    "batch, and changes with the processes and micro-batches. Add its term to the loss instead"
)


class CallCheck:
    """For each step until one has made an update: `watch`, and then `require`. `in_phase` is a model with phases."""

    def __init__(self, setup: Setup, parts: Parts, gradients: GradientAccumulator, in_phase: nn.Module | None) -> None:
        self.setup, self.parts, self.gradients, self.in_phase = setup, parts, gradients, in_phase
        self._called: list[tuple[int, str]] = []  # in order
        self._unwatched: set[tuple[int, str]] = set()
        self._undo = ExitStack()

    def watch(self, results: Mapping[PhaseOptimizer, StepResult]) -> None:
        """`results` will fill with what each phase of the step finds."""
        task, parts, self._results = self.setup.task, self.parts, results
        watched: list[tuple[object, str]] = [(task, "before_step"), (task, "after_step"), (parts.ema, "update")]
        watched += [(self.setup.accelerator, "autocast"), (self.in_phase, "forward")]
        for optimizer, clipper in zip(parts.optimizers, parts.clippers, strict=True):
            watched += [(optimizer, "zero_grad"), (clipper, "clip_gradients")]
            self._watch(optimizer, "step", before=functools.partial(self._require_gradients, optimizer))
        for owner, method in watched:
            if owner is not None:
                self._watch(owner, method)
        self._watch_backward_passes()

    def stop(self) -> None:
        self._undo.close()

    def require(self) -> None:
        self.stop()
        results = self._results
        config, task, accelerator = self.setup.config, self.setup.task, self.setup.accelerator
        if not results:
            _refuse("did not call run.micro_batches, so there is no gradient")
        if config.schedule.kind != "none" and any(optimizer.rate_scale is None for optimizer in results):
            _refuse(f"did not call adjust_lr, so schedule.kind={config.schedule.kind} has no effect")
        if overrides(task, "before_step"):
            self._require(task, "before_step", "task.before_step", "the task's ramps do not move")
        if accelerator.native_amp:
            self._require(accelerator, "autocast", "accelerator.autocast", "train.precision has no effect")
        if self.in_phase is not None:
            self._require(self.in_phase, "forward", "run.model", "the task is not told the phase")
        for optimizer, clipper in zip(self.parts.optimizers, self.parts.clippers, strict=True):
            if result := results.get(optimizer):
                self._require(optimizer, "zero_grad", "optimizer.zero_grad", "gradients add up over the steps")
            if result and result.usable:
                self._require(optimizer, "step", "optimizer.step", "the weights do not move")
            if result and result.usable and (mode := config.clip.mode) != "none":
                self._require(clipper, "clip_gradients", "clip_gradients", f"clip.mode={mode} has no effect")
            if self._is_out_of_order((id(clipper), "clip_gradients"), (id(optimizer), "step")):
                _refuse("called clip_gradients after optimizer.step, where it has no effect")
        has_updated = any(result.usable for result in results.values())
        if has_updated and config.ema.decay is not None:
            self._require(self.parts.ema, "update", "ema.update", "the EMA does not move")
        if has_updated and overrides(task, "after_step"):
            self._require(task, "after_step", "task.after_step", "the task's targets do not move")

    def _watch(self, owner: object, method: str, before: Callable[[], None] = lambda: None) -> None:
        if method in vars(owner) or not (original := getattr(owner, method, None)):
            return self._unwatched.add((id(owner), method))  # it is not ours to replace

        def watched(*args: Any, **kwargs: Any) -> Any:
            before()
            self._called.append((id(owner), method))
            return original(*args, **kwargs)

        vars(owner)[method] = watched
        self._undo.callback(vars(owner).pop, method)

    def _watch_backward_passes(self) -> None:
        """Warns of one that the loop has not weighed."""
        strays: list[bool] = []
        self._undo.callback(lambda: warn(STRAY_BACKWARD) if any(strays) else None)
        for parameter in self.setup.task.parameters():
            if parameter.requires_grad and not is_sharded(parameter):
                # A hook on the parameter itself would slow every later step, even once it is removed.
                node = get_gradient_edge(parameter).node
                hook = node.register_prehook(lambda _: strays.append(not self.gradients.is_in_backward))
                self._undo.callback(lambda hook, _node_to_keep_alive: hook.remove(), hook, node)

    def _require_gradients(self, optimizer: PhaseOptimizer) -> None:
        has_none = all(parameter.grad is None for parameter in optimizer.parameters())
        if has_none and optimizer in self._results and optimizer.has_usable_gradients:
            _refuse("called optimizer.zero_grad just before optimizer.step, so the weights do not move")

    def _require(self, owner: object, method: str, call: str, otherwise: str) -> None:
        if (id(owner), method) not in {*self._called, *self._unwatched}:
            _refuse(f"did not call {call}, so {otherwise}")

    def _is_out_of_order(self, first: tuple[int, str], then: tuple[int, str]) -> bool:
        """Tells whether both were called, but `then` never after `first`."""
        return {first, then} <= {*self._called} and then not in self._called[self._called.index(first) :]


def _refuse(problem: str) -> NoReturn:
    raise UserError(f"the first step in train.py {problem}. If that is meant, pass check_calls=False to launch.start")
