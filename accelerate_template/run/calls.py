"""Sees which calls train.py makes in its first steps, so that an edit leaves none out silently."""

import functools
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from typing import Any, NoReturn

from torch import nn

from ..errors import UserError
from ..model.grad import local_gradients
from ..step.gradients import StepResult
from ..step.optimizers import PhaseOptimizer
from ..task import overrides
from .setup import Setup
from .state import Parts


class MissingCall(UserError):
    """The steps since the last checkpoint were wrong, and must not be saved."""


class CallCheck:
    """For each step until it `is_done`: `watch`, `before_pass`, and `require`. `in_phase` is a model with phases.

    An update may take several steps, so what became of a gradient shows only when the next pass begins.
    """

    def __init__(self, setup: Setup, parts: Parts, in_phase: nn.Module | None, code: str) -> None:
        self.code = code
        self.setup, self.parts, self.in_phase = setup, parts, in_phase
        self._called: list[tuple[int, str]] = []  # in order
        self._unwatched: set[tuple[int, str]] = set()
        self._undo = ExitStack()
        self._unused: set[PhaseOptimizer] = set()  # whose usable gradient has had no update yet
        self._has_updated, self.is_done = False, bool(setup.folder.start)  # unless the checkpoint says otherwise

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
        self._called, self.is_done = [], self._has_updated

    def before_pass(self, optimizer: PhaseOptimizer) -> None:
        gradients = local_gradients(optimizer.parameters())
        was_zeroed = (id(optimizer), "zero_grad") in self._called or optimizer.dropped or not gradients
        if was_zeroed and optimizer in self._unused and not self.is_done:
            self.require_updates()
        if self.is_done and optimizer.has_stepped and not was_zeroed and any(gradient.any() for gradient in gradients):
            _refuse("did not call optimizer.zero_grad, so gradients add up over the steps")

    def state_dict(self) -> dict[str, Any]:
        unused = [optimizer.phase for optimizer in self.parts.optimizers if optimizer in self._unused]
        return {"code": self.code, "unused": unused, "has_updated": self._has_updated, "is_done": self.is_done}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """A loop that has been edited is checked anew."""
        self.is_done = state["is_done"] and state["code"] == self.code
        if state["code"] == self.code:
            self._has_updated = state["has_updated"]
            self._unused = {optimizer for optimizer in self.parts.optimizers if optimizer.phase in state["unused"]}

    def require_updates(self) -> None:
        if self._unused:
            _refuse("did not call optimizer.step, so the weights do not move")

    def stop(self) -> None:
        self._undo.close()

    def require(self) -> None:
        self.stop()
        if self.is_done:
            return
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
            if not (optimizer in results and results[optimizer].usable):
                continue
            if not (optimizer.has_stepped or (id(optimizer), "step") in self._called):
                self._unused.add(optimizer)
                continue
            self._unused.discard(optimizer)
            self._has_updated = True
            if (mode := config.clip.mode) != "none":
                self._require(clipper, "clip_gradients", "clip_gradients", f"clip.mode={mode} has no effect")
            if self._is_out_of_order((id(clipper), "clip_gradients"), (id(optimizer), "step")):
                _refuse("called clip_gradients after optimizer.step, where it has no effect")
        if self._has_updated and config.ema.decay is not None:
            self._require(self.parts.ema, "update", "ema.update", "the EMA does not move")
        if self._has_updated and overrides(task, "after_step"):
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

    def _require_gradients(self, optimizer: PhaseOptimizer) -> None:
        has_none = all(parameter.grad is None for parameter in optimizer.parameters())
        if has_none and not self.is_done and optimizer in self._results and optimizer.has_usable_gradients:
            _refuse("called optimizer.zero_grad just before optimizer.step, so the weights do not move")

    def _require(self, owner: object, method: str, call: str, otherwise: str) -> None:
        if (id(owner), method) not in {*self._called, *self._unwatched}:
            _refuse(f"did not call {call}, so {otherwise}")

    def _is_out_of_order(self, first: tuple[int, str], then: tuple[int, str]) -> bool:
        """Tells whether both were called, but `then` never after `first`."""
        return {first, then} <= {*self._called} and then not in self._called[self._called.index(first) :]


def _refuse(problem: str) -> NoReturn:
    raise MissingCall(f"the step in train.py {problem}. If that is meant, pass check_calls=False to launch.start")
