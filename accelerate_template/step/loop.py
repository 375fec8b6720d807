"""What the step in train.py calls: the batches, their micro-batches, the loss, and evaluation.

`Run` adds the log and the checkpoints to this. The check on one batch and the replay add their own ends instead.
"""

import copy
import functools
import time
from collections.abc import Generator, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from torch import Tensor, nn

from .. import checks
from ..data.datasets import Feed
from ..data.loader import Batch
from ..data.seeds import Seed, derive_seed, reseed
from ..distributed.accelerator import compile_if_asked
from ..distributed.ddp import SplitAtBuckets
from ..distributed.group import all_reduce_numbers
from ..distributed.rendezvous import barrier
from ..errors import UserError
from ..log.logger import MetricWindow, phase_key
from ..modules import Switches, frozen_checksum, preserving, saved_tensors
from ..startup import Setup
from ..store.checkpoint import Checkpoint
from ..store.checkpointer import restore, state_of
from ..store.serialize import pack
from ..store.trained import WeightAverage, redo_before_step
from ..store.weights import load_weights
from ..task import RunInfo, overrides
from .evaluation import Scores, numbers_of
from .gradients import GradientAccumulator, StepResult
from .metrics import averages
from .optimizers import EvaluationWeights, PhaseOptimizer, TaskSchedulers, evaluation_weights

LONG_WAIT = 5.0  # seconds of training; a fault should show before it has cost more


class Timer(Protocol):
    """What the library needs of the project's `GlobalTimer`, beside its state."""

    @property
    def running(self) -> bool: ...
    def resume(self) -> None: ...
    def pause(self) -> None: ...
    def get_time(self) -> float: ...


class Parts(NamedTuple):
    """What train.py has built, and checkpoints hold."""

    optimizers: Sequence[PhaseOptimizer]
    clippers: Sequence[object]  # one for each optimizer
    gradients: GradientAccumulator
    ema: WeightAverage | None
    timer: Timer
    extra: Mapping[str, object]


class Flags(NamedTuple):
    """What one rank sees and all must agree on. The step's all-reduce adds it up."""

    stop: float = 0
    save: float = 0
    seconds: float = 0  # on the clock of rank 0
    waited: float = 0  # for data, as the mean of all ranks


class Loop:
    """Resumes the parts if there is a checkpoint. All that train.py calls here is collective."""

    def __init__(self, setup: Setup, parts: Parts, check_calls: bool) -> None:
        self.setup, self.parts, self.config, self.task = setup, parts, setup.config, setup.task
        self.progress, self.gradients, self.timer = setup.progress, parts.gradients, parts.timer
        self.window = MetricWindow()
        self.flags, self.scores = Flags(), Scores()
        self.run_dir: Path | None = self.task.run_info.dir
        self.model = self._wrap_model()
        self.state = self._list_state()
        self._resume()
        pack(state_of(self.state))  # raises if something cannot be saved

        self.first_step = self.progress.step
        self._checks_calls = check_calls and self.first_step == 0
        self._calls = checks.CallCheck()
        self._has_scored = False  # in this launch
        self._may_try_evaluate = overrides(self.task, "evaluate") and not setup.evaluator.seconds
        # Of the step that is under way:
        self.batch: Batch | None = None
        self.results: dict[PhaseOptimizer, StepResult] = {}  # of each phase's first pass over the batch
        self.result = StepResult({}, 0, 0.0, False, [])  # of the latest pass
        self.is_evaluated = self.is_best = self.is_scoring = False
        self._pass: Generator[Any, None, None] | None = None

    # What train.py uses.

    def batches(self) -> Iterator[Batch]:
        """Gives each global batch, until the run is finished or asked to stop. Between two, it logs and saves."""
        self.timer.resume()
        for batch in self.steps():
            if self._checks_calls:
                self._watch_calls()
            yield batch
            self.end_step()

    def micro_batches(self, batch: Batch, optimizer: PhaseOptimizer) -> Iterator[Any]:
        """Gives this process's share of the batch. After the last one, each `.grad` is that of the whole batch."""
        self._pass = self._accumulate(batch, optimizer)
        return self._pass

    def loss(self, metrics: dict[str, Any]) -> Tensor:
        """Notes what the task's `forward` returned, and returns the micro-batch's mean loss."""
        if not (self._pass and self.gradients.optimizer.is_accumulating):
            raise UserError("run.loss belongs inside `for inputs in run.micro_batches(batch, optimizer)`")
        return self.gradients.mean_loss(metrics)

    @property
    def can_update(self) -> bool:
        """False if the gradient is not finite, the batch had nothing to learn from, or the phase was skipped."""
        return self.result.usable

    @property
    def grad_norm(self) -> float:
        return self.result.grad_norm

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
            self.window.add_clip(optimizer.phase, self.grad_norm, clip_threshold, self.config.clip.mode == "auto")
        for name, value in values.items():
            key = f"train/{optimizer.phase}/{name}" if optimizer.phase else f"train/{name}"
            self.window.updates[key] = value.detach().item() if isinstance(value, Tensor) else value

    def evaluation_is_due(self) -> bool:
        """Counts the step, and tells whether eval.every or the end of the run asks for an evaluation after it."""
        self.count_step()
        is_due = self.progress.is_due(self.config.eval.every) or self.task.run_link.wants_to_end
        return is_due and bool(self.config.eval.splits) and not self.is_evaluated

    def evaluate(self) -> None:
        """Scores the model and its EMA. Only a run's last scores are sure to be of whole splits."""
        self.count_step()
        evaluator, best, step = self.setup.evaluator, self.setup.best, self.progress.step
        started, best_before = time.perf_counter(), best.state_dict()
        watched = {} if self._has_scored else evaluator.buffers.current()
        buffers = {name: buffer.clone() for name, buffer in watched.items()}
        self._has_scored, self._may_try_evaluate, self.is_scoring = True, False, True
        try:
            self.scores = self._score(sample=True)
            checks.warn_of_changed_buffers(buffers, evaluator.buffers.current())
            self.is_best = best.update(numbers_of(self.scores), step)
            if evaluator.has_sample and self.is_finished:
                self.scores = self._score(sample=False)
        except Exception:
            best.load_state_dict(best_before)
            raise
        self.is_scoring, self.is_evaluated = False, True
        evaluator.seconds += time.perf_counter() - started
        reseed(derive_seed(self.config.seed, Seed.AFTER_EVAL, step), self.task.device)
        was_finished = self.is_finished
        self.task.after_eval(numbers_of(self.scores))
        if evaluator.has_sample and self.is_finished and not was_finished:  # by `end_run`
            self.scores = self._score(sample=False)
        barrier()

    def finish(self) -> dict[str, Any]:
        """Ends the launch, and returns its summary on every process."""
        raise NotImplementedError

    # The stages of a step. `Run` and its kin override the last three.

    @property
    def is_finished(self) -> bool:
        return self.progress.done == 1 or self.setup.best.out_of_patience or self.task.run_link.wants_to_end

    @property
    def is_ending(self) -> bool:
        return self.flags.stop > 0 or self.is_finished

    def steps(self) -> Iterator[Batch]:
        """Begins each step, under a seed that all ranks share."""
        loader = self.load()
        if self.progress.is_pending:  # the last launch failed in this step's evaluation
            self.end_step()
        while not self.is_ending:
            self.batch = next(loader, None)
            if self.setup.rollouts or self.progress.step == self.first_step:
                self.tell_task()  # empty rollouts may have passed
            if self.batch is None:  # the last ones were, and so the budget ends without a step
                self.progress.is_pending = self.progress.step > 0
                self.end_step()
                return
            self.results = {}
            self.is_evaluated = self.is_best = False
            reseed(derive_seed(self.config.seed, Seed.BEFORE_STEP, self.progress.step), self.setup.accelerator.device)
            yield self.batch

    def own_flags(self) -> Flags:
        loader = self.setup.loader
        return Flags(seconds=self.timer.get_time() if loader.rank == 0 else 0, waited=loader.waited / loader.world_size)

    def record(self, optimizer: PhaseOptimizer, result: StepResult) -> None:
        """Takes note of a pass over the batch. A closure's further passes do not count in the log."""
        self.result, self.flags = result, Flags(*result.flags)
        if optimizer in self.results:
            return
        self.results[optimizer] = result
        if result.sums:
            self.window.add(optimizer.phase, result.sums, result.items, result.grad_norm, self.progress.step + 1)
            if self.config.log.layers:
                self.window.add_layers(self.task, optimizer.parameters())
        if optimizer is self.parts.optimizers[-1]:
            self._publish_metrics()

    def count_step(self) -> None:
        """Counts the step that is under way, if there is one."""
        if self.batch is None:
            return
        if self._pass and self.gradients.optimizer.is_accumulating:
            raise UserError("the loop over run.micro_batches must run to its end, where the gradients are summed")
        if self._checks_calls:
            self._require_calls()
        if not self.results:  # train.py skipped this step, but the ranks must still agree on when to stop
            self.flags = Flags(*all_reduce_numbers(self.own_flags()))
        for optimizer, result in self.results.items():
            if result.sums:
                self.window.add_rates(optimizer)
        self.progress.advance(self.batch, self.flags.seconds)
        self.batch, self.progress.is_pending = None, True
        self.tell_task()
        if self.gradients.sharded:  # so that evaluation and checkpoints have their memory
            self.task.zero_grad()
        if self.progress.step == self.first_step + 1:
            self.after_first_step()
        if self._may_try_evaluate and self.progress.seconds_until(self.config.eval.every) > LONG_WAIT:
            self._try_evaluate()

    def end_step(self) -> None:
        """Does what train.py has not done of counting and evaluating, and then logs and saves."""
        self.count_step()
        if self.progress.is_pending:
            if self.evaluation_is_due():
                with self.untimed():
                    self.evaluate()
            self.progress.is_pending = False
            self.write_log()
            self.save()

    def load(self) -> Iterator[Batch]:
        return self.setup.loader.load(self.setup.accelerator.device, self.progress.examples, self.progress.position)

    def write_log(self) -> None:
        """Writes the step's line, if one is due."""

    def save(self) -> None:
        """Starts a checkpoint, if one is due."""

    def after_first_step(self) -> None:
        with self.untimed():
            pack(state_of(self.state))  # only now do the optimizers have a state
            self.require_unchanged_frozen()
            if self.setup.needs_dry_run:
                self.setup.dry_run()

    def tell_task(self) -> None:
        metrics = self.task.run_link.last_metrics
        vars(self.task)["run_info"] = RunInfo(self.progress.step, self.progress.done, self.run_dir, False, metrics)

    def require_unchanged_frozen(self) -> None:
        if frozen_checksum(self.task) != self.setup.frozen:
            raise UserError(
                "a weight or a batch statistic under freeze_pretrained has changed, and checkpoints would lack it. "
                "For a part that will change, use requires_grad_(False) instead"
            )

    @contextmanager
    def untimed(self) -> Iterator[None]:
        was_running = self.timer.running
        self.timer.pause()
        yield
        if was_running:
            self.timer.resume()

    def abandon_step(self) -> None:
        """Leaves the task as between two steps, after an exception in one."""
        self._calls.stop()
        if self._pass:
            self._pass.close()

    def _accumulate(self, batch: Batch, optimizer: PhaseOptimizer) -> Generator[Any, None, None]:
        optimizer.is_accumulating = True
        inputs_of = self.gradients.micro_batches(batch, optimizer)
        try:
            for inputs in inputs_of:
                yield inputs
                if not self.gradients.backward_calls:
                    raise UserError("each micro-batch needs `loss = run.loss(metrics)`, and then `loss.backward()`")
        finally:
            inputs_of.close()
        result = self.gradients.all_reduce(self.own_flags())
        optimizer.is_accumulating = optimizer.has_partial_gradients = False
        optimizer.has_usable_gradients = result.usable
        self.record(optimizer, result)

    def _publish_metrics(self) -> None:
        metrics: dict[str, float] = {}
        for optimizer, result in self.results.items():
            means = averages(result.sums)
            metrics |= {f"{optimizer.phase}/{name}": means[name] for name in means} if optimizer.phase else means
        self.task.run_link.last_metrics = metrics
        self.tell_task()

    def _wrap_model(self) -> nn.Module:
        """Returns what train.py calls: the task, compiled if that is asked for, and told the phase if it has any."""
        model = compile_if_asked(self.task, self.setup.accelerator, self.config.train.compile)
        if model is not self.task and self.gradients.overlap and self.gradients.overlap.is_wanted:
            model = SplitAtBuckets(model, self.setup.accelerator.device)
        return _InPhase(model, self.gradients) if self.parts.optimizers[0].phase else model

    def _list_state(self) -> dict[str, Any]:
        """Returns all that a checkpoint holds, under the names that it has there."""
        setup, parts = self.setup, self.parts
        with_clippers = zip(parts.optimizers, parts.clippers, strict=True)
        state = {
            "task": self.task,
            "ema": parts.ema,
            "gradients": parts.gradients,
            "timer": parts.timer,
            **{phase_key("optimizers", optimizer.phase): optimizer for optimizer in parts.optimizers},
            **{phase_key("clipper", optimizer.phase): clipper for optimizer, clipper in with_clippers},
            "schedulers": TaskSchedulers(self.task, parts.optimizers),
            "used": EvaluationWeights(self.task, parts.optimizers),
            "progress": setup.progress,
            "best": setup.best,
            "evaluation": setup.evaluator,
            "tracker": self.window,
            "switches": Switches(self.task),
            "data": setup.loader.dataset if isinstance(setup.loader.dataset, Feed) else None,
            "order": setup.loader.order if setup.loader.settings.has_own_order else None,
            "run/rollouts": setup.rollouts,  # no keyword of the user's can be these two
            "run/link": self.task.run_link,
        }
        if taken := sorted(parts.extra.keys() & state.keys()):
            raise UserError(f"checkpoints already hold a {taken[0]!r}. Give yours another name")
        return {**state, **parts.extra}

    def _resume(self) -> None:
        folder, progress = self.setup.folder, self.progress
        if folder.start:
            checkpoint = Checkpoint(folder.start).keep_open()

            def load_task(strict: bool) -> None:
                load_weights(self.task, checkpoint.read("task", lazily=True), strict)

            early = {name: self.state[name] for name in ("progress", "run/rollouts", "run/link")}
            restore(checkpoint, early)
            self.tell_task()
            redo_before_step(self.task, load_task, self.task.run_info, progress.last_done)
            restore(checkpoint, self.state | {"run/rollouts": None})
        if folder.has_changed or folder.branch:
            self.task.run_link.wants_to_end = False
            if self.is_finished and not progress.is_pending and not self.config.run.replay:
                limit = "the budget" if progress.done == 1 else "train.patience"
                problem = f"{folder.branch or folder.path} has no steps left that the changes could apply to"
                raise UserError(f"{problem}: raise {limit} too")
        self.window.start(self.timer.get_time(), progress.examples)

    def _score(self, sample: bool, most_batches: int | None = None) -> Scores:
        evaluator, info = self.setup.evaluator, self.task.run_info
        with evaluation_weights(self.task, self.parts.optimizers):
            scores = evaluator.score("", sample, most_batches)
        if self.parts.ema:
            self.task.run_info = info._replace(is_ema=True)
            with self.parts.ema.applied():
                scores |= evaluator.score("_ema", sample, most_batches)
            self.task.run_info = info
        return scores

    def _try_evaluate(self) -> None:
        """Shows a fault in `evaluate` now, rather than after a long wait. The run keeps nothing of it."""
        self._may_try_evaluate = False
        if not self.config.eval.splits:
            return
        stateful = [*modules_with_extra_state(self.task)]
        states = [copy.deepcopy(module.get_extra_state()) for module in stateful]
        link_state = self.task.run_link.state_dict()
        with self.untimed(), preserving(self.task, saved_tensors(self.task)):
            names = numbers_of(self._score(sample=True, most_batches=1))
        for module, state in zip(stateful, states, strict=True):
            module.set_extra_state(state)
        self.task.run_link.load_state_dict(link_state)
        self.setup.best.require_among(names)

    def _watch_calls(self) -> None:
        watched: list[tuple[object, str]] = [(self.task, "before_step"), (self.task, "after_step")]
        watched += [(self.setup.accelerator, "autocast")]
        watched += [(self.model, "forward")] if self._has_wrapper else []
        watched += [(self.parts.ema, "update")] if self.parts.ema else []
        for optimizer, clipper in zip(self.parts.optimizers, self.parts.clippers, strict=True):
            watched += [(optimizer, "zero_grad")] + [(clipper, "clip_gradients")] * bool(clipper)
            self._calls.watch(optimizer, "step", before=functools.partial(self._require_gradients, optimizer))
        for owner, method in watched:
            self._calls.watch(owner, method)
        self._calls.watch_gradients(self.task.parameters(), lambda: self.gradients.is_in_backward)

    def _require_gradients(self, optimizer: PhaseOptimizer) -> None:
        has_none = all(parameter.grad is None for parameter in optimizer.parameters())
        if has_none and optimizer in self.results and self.can_update:
            raise checks.wrong_step("called optimizer.zero_grad just before optimizer.step, so the weights do not move")

    @property
    def _has_wrapper(self) -> bool:
        return isinstance(self.model, _InPhase)

    def _require_calls(self) -> None:
        """Goes on until a step has made an update, as only that one must make all the calls."""
        calls, config, task = self._calls, self.config, self.task
        calls.stop()
        if not self.results:
            raise checks.left_out("run.micro_batches", "there is no gradient")
        if config.schedule.kind != "none" and any(optimizer.rate_scale is None for optimizer in self.results):
            raise checks.left_out("adjust_lr", f"schedule.kind={config.schedule.kind} has no effect")
        if overrides(task, "before_step"):
            calls.require(task, "before_step", "task.before_step", "the task's ramps do not move")
        if self.setup.accelerator.native_amp:
            calls.require(self.setup.accelerator, "autocast", "accelerator.autocast", "train.precision has no effect")
        if self._has_wrapper:
            calls.require(self.model, "forward", "run.model", "the task is not told the phase")
        for optimizer, clipper in zip(self.parts.optimizers, self.parts.clippers, strict=True):
            if result := self.results.get(optimizer):
                calls.require(optimizer, "zero_grad", "optimizer.zero_grad", "gradients add up over the steps")
            if result and result.usable:
                calls.require(optimizer, "step", "optimizer.step", "the weights do not move")
            if result and result.usable and config.clip.mode != "none":
                calls.require(
                    clipper, "clip_gradients", "clip_gradients", f"clip.mode={config.clip.mode} has no effect"
                )
            if calls.is_out_of_order((clipper, "clip_gradients"), (optimizer, "step")):
                raise checks.wrong_step("called clip_gradients after optimizer.step, where it has no effect")
        if self.has_updated:
            self._checks_calls = False
            if config.ema.decay is not None:
                calls.require(self.parts.ema, "update", "ema.update", "the EMA does not move")
            if overrides(task, "after_step"):
                calls.require(task, "after_step", "task.after_step", "the task's targets do not move")


class _InPhase(nn.Module):
    """Calls the task with the name of the phase whose micro-batches are under way."""

    def __init__(self, module: nn.Module, gradients: GradientAccumulator) -> None:
        super().__init__()
        self.module, self.gradients = module, gradients

    def forward(self, inputs: Any) -> Any:
        return self.module(inputs, self.gradients.optimizer.phase)


def modules_with_extra_state(task: nn.Module) -> Iterator[nn.Module]:
    return (module for module in task.modules() if type(module).set_extra_state is not nn.Module.set_extra_state)
