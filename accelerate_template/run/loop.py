"""What the step in train.py calls, in the order in which it calls it.

`Run`, `Replay` and `OverfitCheck` differ only in what happens around the step. They say so through the hooks at the end
of `Loop`, and override nothing else.
"""

import math
import time
from abc import ABC, abstractmethod
from collections.abc import Generator, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from torch import Tensor, nn

from ..data.batch import Batch
from ..data.loader import Start
from ..data.seeds import Seed, derive_seed, reseed
from ..distributed.accelerator import compile_if_asked
from ..distributed.agreement import begin_stage, require_on_all
from ..distributed.group import all_reduce_numbers
from ..distributed.stopping import StopRequest
from ..errors import UserError
from ..log.window import MetricWindow
from ..model.ddp import SplitAtBuckets
from ..model.metrics import averages
from ..step.evaluation import Scores
from ..step.gradients import GradientAccumulator, StepResult
from ..step.optimizers import PhaseOptimizer
from .calls import CallCheck
from .scoring import CutShort, Scoring
from .setup import Setup
from .state import Parts, State

LONG_WAIT = 5.0  # seconds of training; a fault should show before it has cost more


class Flags(NamedTuple):
    """What one rank sees and all must agree on. The step's all-reduce adds it up."""

    stop: float = 0
    save: float = 0
    seconds: float = 0  # on the clock of rank 0
    waited: float = 0  # for data, as the mean of all ranks
    hurry: float = 0  # the stop came by a signal, whose sender may soon kill the run


class Loop(ABC):
    """Resumes the parts if there is a checkpoint. All that train.py calls here is collective.

    `loop_code` is a checksum of train.py's loop, whose calls are checked when it is new. None turns that off.
    """

    def __init__(self, setup: Setup, parts: Parts, loop_code: str | None) -> None:
        self.setup, self.parts, self.config, self.task = setup, parts, setup.config, setup.task
        self.progress, self.timer, self.window = setup.progress, parts.timer, MetricWindow()
        self.gradients = GradientAccumulator(self.task, setup.accelerator, parts.optimizers)
        self.gradients.seeds_by_rank = setup.folder.first_format < 4
        self.model = self._wrap_model()
        in_phase = self.model if parts.optimizers[0].phase else None
        calls = CallCheck(setup, parts, in_phase, loop_code) if loop_code else None
        self.state = State(setup, parts, self.gradients, self.window, calls)
        self.state.resume()
        self.state.require_saveable()
        self.window.start(self.timer.get_time(), self.progress.examples)

        self.first_step = self.progress.step  # of this launch
        self.scoring = Scoring(setup, parts, self.state.kept)
        self.calls = calls if calls and not calls.is_done else None
        # What goes into the flags:
        self.stop: StopRequest | None = None
        self.next_save = math.inf  # on the monotonic clock
        self.clock = self.timer.get_time
        # Of the step that is under way:
        self.batch: Batch | None = None
        self.results: dict[PhaseOptimizer, StepResult] = {}  # of each phase's first pass over the batch
        self.result, self.flags = StepResult({}, 0, 0.0, False, []), Flags()  # of the latest pass
        self.scores = Scores()
        self.is_evaluated = self.is_best = False
        self._pass: Generator[Any, None, None] | None = None

    def batches(self) -> Iterator[Batch]:
        """Gives each global batch, until the run is finished or asked to stop. Between two, it logs and saves."""
        self.timer.resume()
        batches = self.load()
        self.end_step()  # which is due if the last launch ended before that step's evaluation
        while not self.should_end():
            self.batch = next(batches, None)
            if self.setup.rollouts or self.progress.step == self.first_step:
                self.setup.tell_task()  # empty rollouts may have passed
            if self.batch is None:  # the last ones were, and so the budget ends without a step
                self.progress.is_pending = self.progress.step > 0
                self.end_step()
                return
            self.results = {}
            self.is_evaluated = self.is_best = False
            for optimizer in self.parts.optimizers:
                optimizer.begin_step()
            if self.calls:
                self.calls.watch(self.results)
            reseed(derive_seed(self.config.seed, Seed.BEFORE_STEP, self.progress.step), self.gradients.device)
            yield self.batch
            self.end_step()

    def micro_batches(self, batch: Batch, optimizer: PhaseOptimizer) -> Iterator[Any]:
        """Gives this process's share of the batch. After the last one, each `.grad` is that of the whole batch."""
        self._pass = self._make_pass(batch, optimizer)  # kept, so that a fault can close it
        return self._pass

    def _make_pass(self, batch: Batch, optimizer: PhaseOptimizer) -> Generator[Any, None, None]:
        is_first = optimizer not in self.results  # a closure's further passes do not count in the log
        if is_first:
            if self.calls:
                self.calls.before_pass(optimizer)
            self.before_pass(batch, optimizer)
        begin_stage()
        yield from self.gradients.micro_batches(batch, optimizer)
        self.result = self.gradients.all_reduce(self._own_flags())
        self.flags = Flags(*self.result.flags)
        if is_first:
            self._record(optimizer, self.result)
            self.after_pass(optimizer, self.result)

    def _own_flags(self) -> Flags:
        loader, is_main = self.setup.loader, self.gradients.rank == 0
        return Flags(
            stop=self.stop is not None and self.stop.is_wanted,
            save=is_main and time.monotonic() > self.next_save,
            seconds=self.clock() if is_main else 0,
            waited=loader.waited / loader.world_size,
            hurry=self.stop is not None and self.stop.was_signalled,
        )

    def _record(self, optimizer: PhaseOptimizer, result: StepResult) -> None:
        """Gives a pass's metrics to the log and, after the last phase, those of all phases to the task."""
        self.results[optimizer] = result
        if result.sums:
            self.window.add(optimizer.phase, result.sums, result.items, result.grad_norm, self.progress.step + 1)
            if self.config.log.layers:
                self.window.add_layers(self.task, optimizer.parameters())
        if optimizer is self.parts.optimizers[-1]:
            self.task.run_link.last_metrics = {
                f"{phase.phase}/{name}" if phase.phase else name: mean
                for phase, its_result in self.results.items()
                for name, mean in averages(its_result.sums).items()
            }
            self.setup.tell_task()

    def loss(self, metrics: dict[str, Any]) -> Tensor:
        """Notes what the task's `forward` returned, and returns the micro-batch's mean loss."""
        if not self.is_in_a_pass:
            raise UserError("run.loss belongs inside `for inputs in run.micro_batches(batch, optimizer)`")
        return self.gradients.mean_loss(metrics)

    @property
    def is_in_a_pass(self) -> bool:
        return self._pass is not None and self.gradients.optimizer.is_accumulating

    @property
    def can_update(self) -> bool:
        """False if the gradient is not finite, the batch had nothing to learn from, or the phase was skipped."""
        return self.result.usable

    @property
    def grad_norm(self) -> float:
        """That of all that is in `.grad`. From the update on, it stays what it was when it was last read."""
        return self.gradients.norm_to_clip()

    @property
    def batch_loss(self) -> float:
        """The mean loss of the whole batch, as a closure must return it."""
        return averages(self.result.sums)["loss"]

    @property
    def has_updated(self) -> bool:
        """Whether any phase of this step had a gradient to update with."""
        return any(result.usable for result in self.results.values())

    def log(self, clip_threshold: float | None = None, **values: float | Tensor) -> None:
        """Logs the clipper's threshold, and any other number as train/NAME, with this step's line if it has one."""
        optimizer = self.gradients.optimizer
        if clip_threshold is not None:
            self.window.add_clip(optimizer.phase, self.gradients.last_norm, clip_threshold)
        for name, value in values.items():
            key = f"train/{optimizer.phase}/{name}" if optimizer.phase else f"train/{name}"
            self.window.updates[key] = value.detach().item() if isinstance(value, Tensor) else value

    def count_step(self) -> None:
        """Moves `progress` past the step that is under way, if there is one."""
        if self.batch is None:
            return
        if self.is_in_a_pass:
            raise UserError("the loop over run.micro_batches must run to its end, where the gradients are summed")
        if self.calls:
            self.calls.require()
            self.calls = None if self.calls.is_done else self.calls
        if self.task.run_link.wants_to_end:
            require_on_all("end_run")
        if not self.results:  # train.py skipped this step, but the ranks must still agree on when to stop
            begin_stage()
            self.flags = Flags(*all_reduce_numbers(self._own_flags()))
        for optimizer, result in self.results.items():
            if result.sums:
                self.window.add_rates(optimizer)
        self.window.skipped_steps += any(result.sums and not result.usable for result in self.results.values())
        self.window.left_out += self.batch.left_out
        self.setup.loader.advance(self.batch)
        self.progress.advance(self.batch, self.flags.seconds)
        self.batch, self.progress.is_pending = None, True
        self.setup.tell_task()
        if self.calls and self.setup.is_finished:
            self.calls.require_updates()
        for optimizer in self.parts.optimizers if self.gradients.sharded else ():
            optimizer.free_gradients()  # so that evaluation and checkpoints have their memory
        self._look_for_faults_early()

    def _look_for_faults_early(self) -> None:
        if self.progress.step == self.first_step + 1:
            with self.untimed():
                self.state.require_saveable()  # only now do the optimizers have a state
                self.setup.require_unchanged_frozen()
                if self.setup.needs_dry_run:
                    self.setup.dry_run()
        may_try = self.scoring.is_untried and self.should_evaluate() and not self.flags.hurry
        if may_try and self.progress.seconds_until(self.config.eval.every) > LONG_WAIT:
            with self.untimed():
                self.scoring.try_early()

    def evaluation_is_due(self) -> bool:
        """Tells whether eval.every or the end of the run asks for an evaluation after this step."""
        self.count_step()  # if train.py has not
        return self._owes_evaluation() and not self.flags.hurry

    def _owes_evaluation(self) -> bool:
        is_due = self.progress.is_due(self.config.eval.every) or self.task.run_link.wants_to_end
        return is_due and not self.is_evaluated and self.should_evaluate()

    def evaluate(self) -> None:
        """Scores the model and its EMA. A stop signal cuts that short, and the next launch makes up for it."""
        self.count_step()  # if train.py has not
        try:
            self.scores, self.is_best = self.scoring.evaluate(self.stop)
            self.is_evaluated = True
        except CutShort:
            self.flags = self.flags._replace(stop=1, hurry=1)

    def end_step(self) -> None:
        """Does what train.py has left undone of counting and evaluating, and then what follows a step."""
        self.count_step()
        if self.progress.is_pending:
            if self.evaluation_is_due():
                with self.untimed():
                    self.evaluate()
            self.progress.is_pending = self._owes_evaluation()
            self.after_step()

    @abstractmethod
    def finish(self) -> dict[str, Any]:
        """Ends the launch, and returns its summary on every process."""

    @contextmanager
    def untimed(self) -> Iterator[None]:
        was_running = self.timer.running
        self.timer.pause()
        yield
        if was_running:
            self.timer.resume()

    def abandon_step(self) -> None:
        """Leaves the task as between two steps, after an exception in one."""
        if self.calls:
            self.calls.stop()
        if self._pass:
            self._pass.close()

    def _wrap_model(self) -> nn.Module:
        """Returns what train.py calls: the task, compiled if that is asked for, and told the phase if it has any."""
        model = compile_if_asked(self.task, self.setup.accelerator, self.config.train.compile)
        if model is not self.task and self.gradients.overlap.is_wanted:
            model = SplitAtBuckets(model, self.setup.accelerator.device)
        return _InPhase(model, self.gradients) if self.parts.optimizers[0].phase else model

    # The six hooks.

    def load(self) -> Iterator[Batch]:
        start = Start(self.progress.step, self.progress.examples, self.progress.position)
        return self.setup.loader.load(self.gradients.device, start)

    def before_pass(self, batch: Batch, optimizer: PhaseOptimizer) -> None:  # noqa: B027
        """Runs before a phase's first pass over the batch."""

    def after_pass(self, optimizer: PhaseOptimizer, result: StepResult) -> None:  # noqa: B027
        """Runs when that pass's gradient is whole, and not clipped yet."""

    def should_evaluate(self) -> bool:
        return bool(self.config.eval.splits)

    def after_step(self) -> None:  # noqa: B027
        """Runs when a step is counted and evaluated."""

    def should_end(self) -> bool:
        return self.flags.stop > 0 or self.setup.is_finished


class _InPhase(nn.Module):
    """Calls the task with the name of the phase whose micro-batches are under way."""

    def __init__(self, module: nn.Module, gradients: GradientAccumulator) -> None:
        super().__init__()
        self.module, self.gradients = module, gradients

    def forward(self, inputs: Any) -> Any:
        return self.module(inputs, self.gradients.optimizer.phase)
