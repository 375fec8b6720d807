"""The loop with a run folder: it logs and saves between steps, and stops when it is asked to."""

import math
import shutil
import time
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

from ..config import trust
from ..data.batch import Batch
from ..distributed.agreement import OtherRankFailed
from ..distributed.devices import warn_of_idle_gpus
from ..distributed.rendezvous import FAREWELL, Job, barrier, poll, run_on_main
from ..distributed.shutdown import Failure, is_lost_contact, on_failure, this_process
from ..distributed.stopping import StopRequest
from ..errors import ExportError, RunError, UserError
from ..files import fsync
from ..log.display import say_header, say_summary
from ..log.launches import LaunchRecord, describe_layout
from ..log.logger import Logger, copy_log
from ..log.profiling import profiled
from ..model.buffers import warn_of_drift
from ..model.frozen import frozen_count
from ..model.modules import get_param_count
from ..ranks import is_main_process
from ..remote import fetch, local_path, url_of
from ..step.non_finite import Diverged
from ..step.optimizers import PhaseOptimizer
from ..step.trained import export_task, save_final_weights, save_reference
from ..store import checkpoint
from ..store.checkpoint import BEST, LATEST, list_checkpoints, run_of, step_of
from ..store.checkpointer import Checkpointer
from ..store.records import Json
from ..store.states import REFERENCE
from ..store.upgrade import FORMAT
from .calls import MissingCall
from .going_on import how_to_go_on
from .loop import LONG_WAIT, Loop
from .rescue import Rescue
from .setup import Setup
from .state import Parts

NOTHING_TO_LEARN = "no step had anything to learn from: the count of the loss was always 0"
NOTHING_IN_ROLLOUTS = "no step had anything to learn from: every rollout was empty"


class Run(Loop):
    def __init__(
        self, setup: Setup, parts: Parts, loop_code: str | None, stop: StopRequest, on_exit: ExitStack
    ) -> None:
        super().__init__(setup, parts, loop_code)
        self.folder, self.on_exit = setup.folder, on_exit
        self.stop: StopRequest = stop
        config, folder, step = self.config, self.folder, self.progress.step
        self.window.launched = stop.started
        self.summary: Json = {}  # once the launch has ended
        self._has_drifted = False
        self.is_auto = folder.config.train.micro_batch_size == "auto"
        self.auto_size = config.train.micro_batch_limit if self.is_auto else None  # once it has been halved
        self.gradients.was_halved = bool(self.auto_size)
        self._mark_as_saved()
        barrier()

        stop.listen()
        if folder.checkpoint and setup.has_new_reference:  # before task.json says that it is there
            save_reference(self.task, folder.path)
            folder.send(REFERENCE)
        folder.begin(self.task.assets, branched_from=folder.origin, **setup.facts)
        self.task.run_info = self.task.run_info._replace(dir=folder.path)
        if not folder.checkpoint:
            self._save_reference()
        keep, keep_every = config.checkpoint.keep, config.checkpoint.keep_every
        self.checkpointer = Checkpointer(
            folder.storage, self.state.state_dict, keep, keep_every, folder.check, folder.is_sender
        )
        if setup.loader.settings.has_own_order:
            self.checkpointer.get_orders = setup.loader.order.files
        self.rescue = Rescue(self, self.checkpointer)
        self.launch_record = self._announce()
        if is_main_process():
            names = filter(trust.DOTTED.search, trust.texts_in([config.task, config.model, config.optim]))
            trust.remember_launch([*names, *trust.texts_in([config.wandb.project, config.wandb.entity])])
        if folder.branch and is_main_process():
            copy_log(run_of(folder.branch), folder.path, step)
        self._write_summary("running")
        # No other settings may stand beside a summary that says "finished", and no summary without a run.
        folder.send(*["summary.json"] * folder.exists, "task.json", "config.yaml", "summary.json")
        self.logger = Logger(folder.path, self.task, step - self.progress.is_pending, folder.check)
        on_exit.enter_context(on_failure(self._record_failure))
        this_process.clean_up_seconds = config.distributed.timeout if url_of(folder.path) else 0  # for its uploads
        self._complete_checkpoints()

    def _save_reference(self) -> None:
        """A branch takes its parent's file, as the task's copies may have moved on from it."""
        parents = self.folder.branch and self.folder.source["reference"] and run_of(self.folder.branch) / REFERENCE
        if parents and self.setup.facts["reference"]:
            run_on_main(lambda: fsync(shutil.copyfile(fetch(parents), self.folder.path / REFERENCE)))
        else:
            save_reference(self.task, self.folder.path)

    def load(self) -> Iterator[Batch]:
        batches: Any = super().load()
        self.on_exit.callback(batches.close)  # which ends the workers
        return self.rescue.watch(profiled(batches, self.config.log.profile, self.folder.path / "trace.json"))

    def before_pass(self, batch: Batch, optimizer: PhaseOptimizer) -> None:
        if not self.results:
            self.rescue.before_first_pass()

    def after_step(self) -> None:
        if self.launch_record and self.progress.step == self.first_step + 1:
            with self.untimed():
                self.folder.check()
                self.launch_record.update_code()
        if self.progress.is_pending:  # the next launch evaluates this step, and writes its line again
            self._save()
            self._write_log()
        else:
            self._write_log()
            self._save()

    def _write_log(self) -> None:
        row: dict[str, Any] = self.scores
        self.scores = {}
        is_due = self.progress.step % self.config.log.every == 0 or self.setup.is_finished
        if is_due:
            link = self.task.run_link
            training = self.window.take_row(
                self.timer.get_time(), self.progress.examples, self.flags.waited, link.logged
            )
            row, link.logged = training | row, {}
        if row:
            row |= self.window.totals(self.progress.examples) | self.setup.loader.totals()
            self.window.remember(row)
            row = {"step": self.progress.step, **row, "train_seconds": self.timer.get_time()}
            self.logger.write(row, self.progress.done, is_final=not self.progress.is_pending)

    def _save(self) -> None:
        settings, step = self.config.checkpoint, self.progress.step
        is_kept = settings.keep_every and step % settings.keep_every == 0
        is_due = self.flags.save or step % settings.every == 0 or is_kept
        # Steps that are not finite must not push out the last good checkpoint.
        is_latest = self.should_end() or bool(is_due and not self.gradients.guard.bad_steps)
        if is_latest or self.is_best:
            with self.untimed():
                self.setup.require_unchanged_frozen()
                self._has_drifted = self._has_drifted or warn_of_drift(self.task)
                if step == self.first_step:  # which was saved before its evaluation
                    self.checkpointer.wait()
                    run_on_main(lambda: self.folder.storage.make_room(step))
                self.setup.loader.share_positions()
                self.checkpointer.save(step, is_latest, self.is_best)
                self._write_summary("running")
                barrier()
            self._mark_as_saved()
        self.checkpointer.raise_if_failed()

    def _mark_as_saved(self) -> None:
        self._saved_step, self.is_best = self.progress.step, False
        self.next_save = time.monotonic() + (self.config.checkpoint.every_time or math.inf)

    def finish(self) -> Json:
        if self.summary:
            return self.summary
        is_saved = self._saved_step == self.progress.step and self.flags.hurry
        if self.batch or (self.progress.is_pending and not is_saved):  # train.py has left its loop by `break`
            if self.results:
                self.count_step()
            self.batch, self.flags = None, self.flags._replace(stop=1)
            self.end_step()
            if self._saved_step < self.progress.step:  # it left at the top, after the last step had ended
                self._save()
        self.timer.pause()
        self.checkpointer.wait()
        if self.setup.is_finished and not self.progress.is_pending:
            self._write_results()
        else:
            self.summary = self._write_summary("stopped")
        self.logger.close(self.summary["status"])
        self.folder.send()
        say_summary(self.folder.path, self.summary, self.stop.command_to_continue(self.folder.path))
        return self.summary

    def after_fault(self, error: Exception) -> None:
        """Saves the last good state if that is safe, and adds what to do next to the error."""
        if self.summary or is_lost_contact(error) or (isinstance(error, UserError) and self._has_no_results()):
            return
        is_in_step, is_saved = self.batch is not None, False
        self.abandon_step()
        with suppress(Exception):
            is_saved = not isinstance(error, MissingCall) and self.rescue.save(self._saved_step)
        command, step = self.stop.command_to_continue(self.folder.path), self.progress.step
        if isinstance(error, OtherRankFailed) and (job := Job.current):
            poll(job.has_failure, FAREWELL)  # so that the rank with the cause reports first
        where = f"in the evaluation after step {step}" if self.scoring.is_under_way else f"after step {step}"
        where = f"in step {step + 1}" if is_in_step or self.rescue.is_loading else where
        kept = f"Step {step} is saved" if is_saved else f"The last checkpoint is of step {self._last_saved_step()}"
        error.add_note(
            f"That was {where}. {kept if is_saved or self._last_saved_step() else 'There is no checkpoint'}."
        )
        error.add_note(how_to_go_on(self, error, command, self.is_auto))
        if is_in_step:
            error.add_note(
                f"to replay:  {command} run.replay={error.first_step if isinstance(error, Diverged) else step + 1}"
            )

    def _last_saved_step(self) -> int:
        with suppress(RunError):
            if self.checkpointer.writing and self.checkpointer.is_last_one_saved():
                return self._saved_step
        return max(map(step_of, list_checkpoints(self.folder.path, LATEST, BEST)), default=0)

    def _announce(self) -> LaunchRecord | None:
        setup, overlap = self.setup, self.gradients.overlap
        batch_size, shares = setup.loader.settings.batch_size, setup.loader.shares(setup.loader.settings.batch_size)
        layout = describe_layout(setup.accelerator, self.gradients.sharded, shares, self.progress.step)
        if layout["parallelism"] == "DDP":
            layout["gradient_sum"] = overlap.describe()
        if layout["parallelism"] and self.config.distributed.reduce_dtype != "fp32":
            layout["gradient_sum"] = f"{layout.get('gradient_sum', 'summed by FSDP')}; sent in bf16"
        layout |= setup.loader.describe()
        datasets = {split: loaders[0].dataset for split, loaders in setup.evaluator.loaders.items() if loaders}
        say_header(
            self.folder.path, layout, batch_size, *self._count_params(), {"train": setup.loader.dataset} | datasets
        )
        warn_of_idle_gpus(setup.accelerator.device)
        facts = layout | {"changes": self.folder.changes}
        return LaunchRecord(self.folder.path, self.stop.command, facts) if is_main_process() else None

    def _complete_checkpoints(self) -> None:
        """A branch must not need its parent, and the last launch may have been cut off between its two saves."""
        folder, best, step = self.folder, self.setup.best, self.progress.step
        parents_best = run_on_main(lambda: _missing_best(folder.path, folder.origin, best.step))
        if folder.branch and not parents_best:
            best.forget()
        if folder.branch or (
            step and (self.setup.is_finished or self.progress.is_due(self.config.checkpoint.keep_every))
        ):
            self.checkpointer.save(step, latest=True, best=False)
            self.checkpointer.wait()
        if parents_best:
            source, copy = Path(parents_best), folder.path / BEST / Path(parents_best).name
            partial = copy.with_name(".partial-best")
            run_on_main(lambda: self.checkpointer.commit(checkpoint.duplicate(source, partial), copy))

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
            self.folder.storage.send()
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
            "skipped_steps": self.window.skipped_steps,
            "done": progress.done,
            "last_done": progress.last_done,
            "branched_from": self.folder.origin,
            "world_size": self.setup.accelerator.num_processes,
            "micro_batch_size": self.auto_size,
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
            self.folder.write_summary(summary)
        return summary

    def _has_no_results(self) -> bool:
        is_early = self.progress.step <= 1 or self.progress.seconds < LONG_WAIT
        has_saved = self.folder.exists or self.checkpointer.writing or list_checkpoints(self.folder.path, LATEST, BEST)
        return is_early and not has_saved

    def _record_failure(self, failure: Failure) -> None:
        if self.summary:  # the launch has ended in good order, and what failed came after
            return
        self.auto_size = failure.micro_batch_size or self.auto_size
        is_false_start = failure.status == 2 and self._has_no_results()
        if not is_false_start:
            with suppress(OSError):  # the disk may be full
                self.folder.write_summary(self._make_summary("failed", error=failure.cause))
                if is_main_process():  # it has the size for the next launch
                    self.folder.storage.send("summary.json", "metrics.jsonl")
        self.logger.close("failed")
        if is_false_start and is_main_process():
            self.folder.discard()
        self.checkpointer.wait_quietly()
        if not is_false_start and is_main_process():
            self.folder.storage.send()


def _missing_best(run: Path, origin: str | None, best_step: int) -> str | None:
    """Returns the parent's checkpoint that is a branch's best, if the branch lacks it and the parent still has it."""
    if not origin or list_checkpoints(run, BEST):
        return None
    with suppress(UserError):  # the parent may be out of reach by now
        candidates = [run_of(local_path(origin)) / kind / f"step-{best_step}" for kind in (BEST, LATEST)]
        return next(map(str, filter(checkpoint.is_intact, candidates)), None)
    return None
