"""One launch of a run: claims its folder, and wires logging, saving and stopping into the loop."""

import functools
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

from . import checks
from .config.loading import load_config
from .config.schema import Config
from .data.datasets import Feed
from .data.loader import Batch
from .data.paths import caching_lookups
from .data.seeds import fork_rng
from .debugging import OverfitCheck, Replay, config_for_debugging
from .distributed.accelerator import warn_of_idle_gpus
from .distributed.ddp import Overlap, warn_of_drift
from .distributed.fsdp import local_part
from .distributed.group import is_main_process
from .distributed.rendezvous import FAREWELL, Job, barrier, poll, run_on_main
from .distributed.shutdown import Failure, StopRequest, is_lost_contact, on_failure
from .errors import ExportError, RunError, UserError
from .log.console import say, say_summary
from .log.logger import Logger, copy_log, describe_layout, say_header
from .log.trackers import require_trackers
from .modules import edit_count, frozen_count, get_param_count, list_tensors
from .project import LaunchRecord
from .startup import Setup
from .step.gradients import Diverged, GradientAccumulator
from .step.loop import LONG_WAIT, Flags, Loop, Parts, Timer, modules_with_extra_state
from .step.optimizers import PhaseOptimizer
from .store import checkpoint
from .store.checkpoint import BEST, LATEST, list_checkpoints, run_of
from .store.checkpointer import Checkpointer
from .store.folder import Json, RunFolder, read_json
from .store.trained import WeightAverage, export_task, save_final_weights, save_reference
from .store.upgrade import FORMAT
from .task import Task, overrides

if TYPE_CHECKING:
    from accelerate import Accelerator

UNPROFILED_STEPS = 5  # the first ones compile and fill caches


@contextmanager
def launch_run(config: Config, accelerator: "Accelerator") -> Iterator["Launch"]:
    """Claims the run folder. Afterwards the process is as it was, so a notebook or a tuner can launch another."""
    with fork_rng(accelerator.device), caching_lookups(), ExitStack() as on_exit:
        launch = Launch(config, accelerator, on_exit)
        try:
            yield launch
        except Exception as error:
            if isinstance(launch.run, Run):
                launch.run.rescue(error)
            raise
        if launch.run and launch.finishes_by_itself:
            launch.run.finish()


class Launch:
    """A run whose folder is claimed, and whose task is built when it is first asked for. Nothing is written yet."""

    def __init__(self, config: Config, accelerator: "Accelerator", on_exit: ExitStack) -> None:
        self.config, self.accelerator, self.on_exit = config_for_debugging(config), accelerator, on_exit
        self.stop = on_exit.enter_context(closing(StopRequest(config.run.time_limit)))
        self.folder = RunFolder(config)
        on_exit.callback(self.folder.release)
        self.run: Loop | None = None
        self.finishes_by_itself = True  # if train.py does not call `finish`

    @property
    def is_finished(self) -> bool:
        """Whether an earlier launch has finished the run, so that there is nothing to train."""
        return self.folder.is_finished

    def summary(self) -> Json:
        """Prints the summary of a finished run, and returns it."""
        summary = read_json(self.folder.path / "summary.json")
        say_summary(self.folder.path, summary)
        return summary

    @functools.cached_property
    def setup(self) -> Setup:
        if self.is_finished:
            raise UserError(f"{self.folder.path} is finished. To train it longer, raise its budget")
        require_trackers(self.config.log.trackers)
        setup = Setup(self.config, self.accelerator, self.folder)
        self.on_exit.callback(setup.evaluator.close)
        return setup

    @property
    def task(self) -> Task:
        """The task, on its device or sharded."""
        return self.setup.task

    @property
    def total_steps(self) -> int:
        """The length of the run as a schedule sees it, whatever the budget. `run.progress.tick` counts up to it."""
        return self.setup.progress.length

    def start(
        self,
        optimizers: Sequence[PhaseOptimizer],
        clippers: Sequence[object],
        ema: WeightAverage | None,
        timer: Timer,
        *,
        check_calls: bool = True,
        **extra: object,
    ) -> Loop:
        """Resumes these from the checkpoint if there is one, and returns the run, which will save them.

        Anything else with `state_dict` and `load_state_dict` can join by keyword. Collective.
        """
        config, device = self.config, self.accelerator.device
        overlap = Overlap(config.distributed.overlap, self.task, device, self.setup.placement.layout.reduce_dtype)
        owned = [id(parameter) for optimizer in optimizers for parameter in optimizer.parameters()]
        if len(set(owned)) < len(owned):  # each phase's DDP would count the other's use of it
            overlap.obstacle = "phases share a parameter"
        gradients = GradientAccumulator(self.task, self.accelerator, config.seed, config.train.max_bad_steps, overlap)
        return self.start_with(Parts(optimizers, clippers, gradients, ema, timer, extra), check_calls)

    def start_with(self, parts: Parts, check_calls: bool) -> Loop:
        if self.config.train.decay_all:
            checks.check_decay_all(parts.optimizers)
        if not self.setup.optim.was_read:
            with suppress(UserError):  # a project need not have a default config
                checks.warn_of_unused_optim(self.setup.optim, load_config().optim)
        if self.config.train.overfit:
            self.run = OverfitCheck(self.setup, parts, check_calls)
        elif self.config.run.replay:
            self.run = Replay(self.setup, parts, self.on_exit)
        else:
            self.run = Run(self.setup, parts, check_calls, self.stop, self.on_exit)
        self.on_exit.callback(self.run.abandon_step)
        return self.run


class Run(Loop):
    """The loop with a run folder: it logs and saves between steps, and stops when it is asked to."""

    def __init__(self, setup: Setup, parts: Parts, check_calls: bool, stop: StopRequest, on_exit: ExitStack) -> None:
        super().__init__(setup, parts, check_calls)
        self.folder, self.stop, self.on_exit = setup.folder, stop, on_exit
        config, folder, step = self.config, self.folder, self.progress.step
        self.window.launched = stop.started
        self.summary: Json = {}  # once the launch has ended
        self._saved_step, self._saved_at = step, time.monotonic()
        self._has_drifted = self._can_undo_step = False
        self._before_step: object = None
        barrier()

        stop.listen()
        folder.begin(self.task.assets, branched_from=folder.origin, **setup.facts)
        self.run_dir = folder.path
        self.tell_task()
        if not folder.checkpoint:
            save_reference(self.task, folder.path)
        keep, keep_every = config.checkpoint.keep, config.checkpoint.keep_every
        self.checkpointer = Checkpointer(folder.path, self.state, keep, keep_every, folder.check)
        self.launch_record = self._announce()
        if folder.branch and is_main_process():
            copy_log(run_of(folder.branch), folder.path, step)
        self._write_summary("running")
        self.logger = Logger(folder.path, step, self.progress.done, config, config.log.trackers, folder.check)
        on_exit.enter_context(on_failure(self._record_failure))
        self._complete_checkpoints()

    def load(self) -> Iterator[Batch]:
        batches: Any = super().load()
        self.on_exit.callback(batches.close)  # which ends the workers
        return profiled(batches, self.config.log.profile, self.folder.path / "trace.json")

    def steps(self) -> Iterator[Batch]:
        has_hook = overrides(self.task, "before_step")
        for batch in super().steps():
            self._before_step = self._traces_of_edits() if has_hook else None
            yield batch

    def micro_batches(self, batch: Batch, optimizer: PhaseOptimizer) -> Iterator[Any]:
        if not self.results:
            self._can_undo_step = not self._before_step or self._before_step == self._traces_of_edits()
        return super().micro_batches(batch, optimizer)

    def own_flags(self) -> Flags:
        every_time, (_, _, seconds, waited) = self.config.checkpoint.every_time, super().own_flags()
        is_time_to_save = every_time and self.setup.loader.rank == 0 and time.monotonic() > self._saved_at + every_time
        return Flags(self.stop.is_wanted, bool(is_time_to_save), seconds, waited)

    def after_first_step(self) -> None:
        super().after_first_step()
        if self.launch_record:
            with self.untimed():
                self.folder.check()
                self.launch_record.update_code()

    def write_log(self) -> None:
        row: dict[str, Any] = self.scores
        self.scores = {}
        is_due = self.progress.step % self.config.log.every == 0 or self.is_finished
        if is_due:
            link = self.task.run_link
            training = self.window.take_row(
                self.timer.get_time(), self.progress.examples, self.flags.waited, link.logged
            )
            row, link.logged = training | row, {}
        if row:
            self.window.remember(row)
            row = {"step": self.progress.step, **row, "train_seconds": self.timer.get_time()}
            self.logger.write(row, self.progress.done)

    def save(self) -> None:
        settings, step = self.config.checkpoint, self.progress.step
        is_kept = settings.keep_every and step % settings.keep_every == 0
        is_due = self.flags.save or step % settings.every == 0 or is_kept
        # Steps that are not finite must not push out the last good checkpoint.
        is_latest = self.is_ending or bool(is_due and not self.gradients.guard.bad_steps)
        if is_latest or self.is_best:
            with self.untimed():
                self.require_unchanged_frozen()
                self._has_drifted = self._has_drifted or warn_of_drift(self.task)
                self.checkpointer.save(step, is_latest, self.is_best)
                self._write_summary("running")
                barrier()
            self._saved_step, self._saved_at, self.is_best = step, time.monotonic(), False
        self.checkpointer.raise_if_failed()

    def finish(self) -> Json:
        if self.summary:
            return self.summary
        if self.batch or self.progress.is_pending:  # train.py has left its loop by `break`
            if self.results:
                self.count_step()
            self.batch, self.flags = None, self.flags._replace(stop=1)
            self.end_step()
            if self._saved_step < self.progress.step:  # it left at the top, after the last step had ended
                self.save()
        self.timer.pause()
        self.checkpointer.wait()
        if self.is_finished:
            self._write_results()
        else:
            self.summary = self._write_summary("stopped")
        self.logger.close(self.summary["status"])
        say_summary(self.folder.path, self.summary, self.stop.command_to_continue(self.folder.path))
        return self.summary

    def rescue(self, error: Exception) -> None:
        """After a fault, saves the last good state if that is safe, and adds what to do next to the error."""
        if self.summary or is_lost_contact(error) or (isinstance(error, UserError) and self._has_no_results()):
            return
        is_in_step, is_in_passes = self.batch is not None, self.batch is self.gradients.batch and not self.results
        self.abandon_step()
        is_saved = False
        with suppress(Exception):
            if self.is_scoring or (is_in_passes and self._undo_step()):
                is_saved = self._save_after_fault()
        command, step = self.stop.command_to_continue(self.folder.path), self.progress.step
        if is_in_step or self.is_scoring:
            where = f"in step {step + 1}" if is_in_step else f"in the evaluation after step {step}"
            kept = f"Step {step} is saved" if is_saved else f"The last checkpoint is of step {self._saved_step}"
            error.add_note(f"That was {where}. {kept if is_saved or self._saved_step else 'There is no checkpoint'}.")
            error.add_note(f"to go on:   {command}")
        if is_in_step:
            error.add_note(
                f"to replay:  {command} run.replay={error.first_step if isinstance(error, Diverged) else step + 1}"
            )

    def _undo_step(self) -> bool:
        """Takes back a step that has not updated anything, unless it may have moved state that we cannot restore."""
        loader = self.setup.loader
        has_moved_data = isinstance(loader.dataset, Feed) and loader.dataset.has_state
        has_lost_order = loader.settings.has_own_order and len(loader.order.drawn) > 1
        has_other_state = self.parts.extra or any(True for _ in modules_with_extra_state(self.task))
        if has_moved_data or has_lost_order or has_other_state or not self._can_undo_step:
            return False
        self.task.zero_grad()
        self.gradients.buffers.roll_back()
        return all(local_part(parameter).isfinite().all() for parameter in self.task.parameters())

    def _traces_of_edits(self) -> object:
        """Returns something that differs once `before_step` has changed any state that a checkpoint holds."""
        tensors = [*list_tensors(self.task, "parameters"), *list_tensors(self.task, "buffers")]
        unscheduled = [optimizer for optimizer in self.parts.optimizers if self.config.schedule.kind == "none"]
        rates = [group.get("lr") for optimizer in unscheduled for group in optimizer.param_groups]
        return list(map(id, tensors)), edit_count(tensors), rates, dict(self.task.run_link.logged)

    def _save_after_fault(self) -> bool:
        """The others may be stuck in a collective. Without FSDP one rank can save alone; with it, all must come."""
        step, job = self.progress.step, Job.current
        if step == self._saved_step and not self.is_scoring:
            return step > 0
        is_first = not job or job.rank == 0
        if job and self.gradients.sharded:
            job.store.add("fault/ready", 1)
            if not poll(lambda: job.store.add("fault/ready", 0) == job.world_size, FAREWELL):
                return False
        elif job and job.rank and self.parts.ema and self.gradients.buffers.current():
            # This rank's average of BatchNorm's statistics is its own, and only that of rank 0 counts.
            if not poll(lambda: job.store.add("fault/first", 0) > 0, FAREWELL):
                return False
        elif job:
            is_first = job.store.add("fault/first", 1) == 1
        if is_first or self.gradients.sharded:
            self.checkpointer.save_after_fault(step, alone=not self.gradients.sharded)
        if job:  # whoever reports the fault ends all ranks, so that waits for the checkpoint
            job.store.set("fault/saved", "") if is_first else job.wait_for("fault/saved")
        return True

    def _announce(self) -> LaunchRecord | None:
        setup, overlap = self.setup, self.gradients.overlap
        batch_size, shares = setup.loader.settings.batch_size, setup.loader.shares(setup.loader.settings.batch_size)
        layout = describe_layout(setup.accelerator, self.gradients.sharded, shares, self.progress.step)
        if layout["parallelism"] == "DDP":
            layout["gradient_sum"] = overlap.describe() if overlap else "a plain sum after the backward pass"
        if layout["parallelism"] and self.config.distributed.reduce_dtype != "fp32":
            layout["gradient_sum"] = f"{layout.get('gradient_sum', 'summed by FSDP')}; sent in bf16"
        datasets = {split: loaders[0].dataset for split, loaders in setup.evaluator.loaders.items() if loaders}
        say_header(
            self.folder.path, layout, batch_size, *self._count_params(), {"train": setup.loader.dataset} | datasets
        )
        warn_of_idle_gpus(setup.accelerator.device)
        return LaunchRecord(self.folder.path, self.stop.command, layout) if is_main_process() else None

    def _complete_checkpoints(self) -> None:
        """A branch must not need its parent, and the last launch may have been cut off between its two saves."""
        folder, best, step = self.folder, self.setup.best, self.progress.step
        parents_best = run_on_main(lambda: _missing_best(folder.path, folder.origin, best.step))
        if folder.branch and not parents_best:
            best.forget()
        if folder.branch or (step and (self.is_finished or self.progress.is_due(self.config.checkpoint.keep_every))):
            self.checkpointer.save(step, latest=True, best=False)
            self.checkpointer.wait()
        if parents_best:
            source, copy = Path(parents_best), folder.path / BEST / Path(parents_best).name
            run_on_main(lambda: checkpoint.commit(checkpoint.duplicate(source, copy.with_name(".partial-best")), copy))

    def _write_results(self) -> None:
        if not self.window.has_had_items:
            raise RunError(NOTHING_IN_ROLLOUTS if self.setup.rollouts and not self.progress.step else NOTHING_TO_LEARN)
        self.folder.check()
        checksums = save_final_weights(self.folder.path, self.task, self.parts.optimizers, self.parts.ema)
        try:
            self.folder.check()
            run_on_main(lambda: export_task(self.folder.path, self.task, self.progress.last_done))
        except ExportError as error:  # the same command would only fail again, and the run's own weights are safe
            self.summary = self._write_summary("finished", checksums=checksums, export_error=str(error))
            self.logger.close("finished")
            error.add_note(
                f"The run is finished, and has its weights. To export again: python export.py {self.folder.path}"
            )
            raise
        self.summary = self._write_summary("finished", checksums=checksums)

    def _count_params(self) -> tuple[int, int]:
        """Returns those that the run saves, and the frozen ones."""
        frozen = frozen_count(self.task)
        return get_param_count(self.task) - frozen, frozen

    def _make_summary(self, status: str, **extra: object) -> Json:
        progress, best, evaluator = self.progress, self.setup.best, self.setup.evaluator
        return {
            "format": FORMAT,
            "status": status,
            **extra,
            "step": progress.step,
            "done": progress.done,
            "last_done": progress.last_done,
            "branched_from": self.folder.origin,
            "world_size": self.setup.accelerator.num_processes,
            "params": self._count_params()[0],
            "train_seconds": self.timer.get_time(),
            "eval_seconds": evaluator.seconds,
            "wall_seconds": self.window.wall_seconds,
            "val_count": evaluator.count,
            "best": {"metric": best.metric, "value": best.value, "step": best.step},
            "metrics": self.window.latest,
        }

    def _write_summary(self, status: str, **extra: object) -> Json:
        summary = self._make_summary(status, **extra)
        if is_main_process():
            self.folder.write_json("summary.json", summary)
        return summary

    def _has_no_results(self) -> bool:
        is_early = self.progress.step <= 1 or self.progress.seconds < LONG_WAIT
        has_saved = self.folder.exists or self.checkpointer.writing or list_checkpoints(self.folder.path, LATEST, BEST)
        return is_early and not has_saved

    def _record_failure(self, failure: Failure) -> None:
        if self.summary:  # the launch has ended in good order, and what failed came after
            return
        is_false_start = failure.status == 2 and self._has_no_results()
        if not is_false_start:
            self.folder.write_failure(self._make_summary("failed", error=failure.cause))
        self.logger.close("failed")
        if is_false_start and is_main_process():
            self.folder.discard()
        self.checkpointer.wait_quietly()


NOTHING_TO_LEARN = "no step had anything to learn from: the count of the loss was always 0"
NOTHING_IN_ROLLOUTS = "no step had anything to learn from: every rollout was empty"


def _missing_best(run: Path, origin: str | None, best_step: int) -> str | None:
    """Returns the parent's checkpoint that is a branch's best, if the branch lacks it and the parent still has it."""
    if not origin or list_checkpoints(run, BEST):
        return None
    candidates = [run_of(Path(origin)) / kind / f"step-{best_step}" for kind in (BEST, LATEST)]
    return next(map(str, filter(checkpoint.is_intact, candidates)), None)


def profiled(batches: Iterator[Batch], steps: int, file: Path) -> Iterator[Batch]:
    """Passes the batches on, and writes a trace of what the loop does with `steps` of them, for Perfetto."""
    if not steps or not is_main_process():
        return batches

    def write(profiler: torch.profiler.profile) -> None:
        profiler.export_chrome_trace(str(file))
        say(f"wrote the profiler's trace to {file}")

    def watched() -> Iterator[Batch]:
        schedule = torch.profiler.schedule(wait=0, warmup=UNPROFILED_STEPS, active=steps, repeat=1)
        with torch.profiler.profile(schedule=schedule, on_trace_ready=write) as profiler:
            for _, batch in zip(range(UNPROFILED_STEPS + steps), batches, strict=False):
                yield batch
                profiler.step()
        yield from batches

    return watched()
