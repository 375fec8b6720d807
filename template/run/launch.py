"""One launch of a run: all the bookkeeping around the step in train.py."""

import time
from collections.abc import Iterator
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any, NamedTuple

from accelerate import Accelerator

from ..config import Config
from ..data.feed import Feed
from ..data.loader import Batch
from ..task import RunInfo
from ..training.accumulation import Accumulator, Outcome
from ..training.advice import check_decay_all
from ..training.evaluator import Results
from ..training.modes import Switches
from ..training.phases import OptimizerGroup
from ..training.rates import OwnSchedulers
from ..training.replicas import warn_of_drift
from ..training.sharding import is_fsdp
from ..utils import GlobalTimer, RunError, UserError, WeightEMA, exclude_from_timer, get_param_count, is_main_process
from ..utils.failures import Failure, on_failure
from ..utils.frozen import frozen_checksum, frozen_count
from ..utils.packing import pack
from ..utils.rendezvous import from_main, wait_for_all
from ..utils.seeds import derive_seed, reseed
from ..utils.stopping import Stop
from ..utils.weights import load_weights
from . import branches, checkpoint_format
from .checkpoints import BEST, LATEST, Checkpoints, list_checkpoints, restore, state_of_parts
from .display import layout_of, say_header, say_summary
from .files import read_json, write_failure, write_json
from .finishing import UsedWeights, export_task, save_final_weights
from .folder import RunFolder
from .log import RunLog
from .profiling import profiled
from .provenance import record_launch
from .scoring import Scoring
from .setting_up import SetUp
from .statistics import Statistics
from .trackers import require_trackers
from .weights import replay_last_step, require_same_frozen

LONG_WAIT = 5.0  # seconds of training; a fault should show before it has cost more


class News(NamedTuple):
    """What one process sees and all must agree on. The step's collective adds it up."""

    stop: float = 0
    save: float = 0
    seconds: float = 0  # on the main process's clock
    waited: float = 0  # for data, as the mean of all processes


class Run:
    """train.py calls the methods in this order: `begin`; `batches`, and for each `news` to `save`; `finish`."""

    def __init__(self, config: Config, accelerator: Accelerator, on_exit: ExitStack) -> None:
        self.config, self.accelerator, self.on_exit = config, accelerator, on_exit
        self.stop = on_exit.enter_context(closing(Stop(config.run.time_limit)))
        self.folder = RunFolder(config)
        on_exit.callback(self.folder.release)
        self.was_finished = self.folder.is_finished
        if self.was_finished:
            return
        require_trackers(config.log.trackers)
        self.set_up = set_up = SetUp(config, accelerator, self.folder)
        self.task, self.progress, self.best = set_up.task, set_up.progress, set_up.best
        self.loader, self.evaluator = set_up.loader, set_up.evaluator
        self.frozen = frozen_checksum(self.task)
        require_same_frozen(self.frozen, self.folder.source, config.run.allow_changes or not self.folder.start)
        self.statistics, self.agreed = Statistics(self.stop.started), News()
        self.scores: Results = {}
        self.has_updated = self.is_best = False  # in this step
        self.has_drifted = False

    def begin(
        self,
        optimizers: dict[str, OptimizerGroup],
        clippers: dict[str, Any],
        gradients: Accumulator,
        ema: WeightEMA | None,
        timer: GlobalTimer,
        **yours: Any,
    ) -> None:
        """Resumes all of these if there is a checkpoint, and opens the run folder."""
        self.optimizers, self.gradients, self.ema, self.timer = optimizers, gradients, ema, timer
        dataset = self.loader.dataset
        self.state = {  # all that a checkpoint holds
            "task": self.task,
            "ema": ema,
            "gradients": gradients,
            "timer": timer,
            **{f"optimizers/{phase}".removesuffix("/"): each for phase, each in optimizers.items()},
            **{f"clipper/{phase}".removesuffix("/"): each for phase, each in clippers.items()},
            "schedulers": OwnSchedulers(self.task, optimizers),
            "used": UsedWeights(self.task, optimizers),
            "progress": self.progress,
            "best": self.best,
            "evaluation": self.evaluator,
            "tracker": self.statistics,
            "switches": Switches(self.task),
            "data": dataset if isinstance(dataset, Feed) else None,
            "order": self.loader.order if self.loader.settings.has_own_order else None,
        }
        if taken := sorted(yours.keys() & self.state.keys()):
            raise UserError(f"run.begin: checkpoints already hold a {taken[0]!r}. Give yours another name")
        self.state |= yours
        if self.config.train.decay_all:
            check_decay_all(optimizers.values())
        self._resume()
        self.scoring = Scoring(self.evaluator, self.best, optimizers, ema)
        pack(state_of_parts(self.state))  # raises if something cannot be saved
        wait_for_all()
        self._open_folder()

    def batches(self) -> Iterator[Batch]:
        """Until the run is finished or asked to stop. Each step begins under a seed that all processes share."""
        loader = self._load()
        while not self.is_ending:
            self.batch = next(loader)
            self.has_updated = self.is_best = False
            reseed(derive_seed(self.config.seed, "before", self.progress.step), self.accelerator.device)
            yield self.batch

    def news(self) -> News:
        every, is_main = self.config.checkpoint.every_time, self.loader.rank == 0
        is_time_to_save = is_main and every is not None and time.monotonic() > self.last_save + every
        waited = self.loader.waited / self.loader.world_size
        return News(self.stop.is_wanted, is_time_to_save, self.timer.get_time() * is_main, waited)

    def record(self, phase: str, outcome: Outcome, **update: Any) -> None:
        """`update` holds numbers to log as they are, such as the rate."""
        self.agreed = News(*outcome.news)
        self.has_updated |= outcome.usable
        if outcome.sums:
            self.statistics.add(phase, outcome.sums, outcome.items, update)

    def advance(self) -> None:
        """Counts the step."""
        self.progress.advance(self.batch, self.agreed.seconds)
        self._tell_task()
        if self.gradients.sharded:  # so that evaluation and checkpoints have their memory
            self.task.zero_grad()
        if self.progress.step == self.first_step + 1:  # only now do the optimizers have a state
            pack(state_of_parts(self.state))
            self._require_unchanged_frozen()
            if self.set_up.is_untried:
                with exclude_from_timer(self.timer):
                    self.set_up.try_out()
        if self.scoring.is_untried and self.progress.seconds_until(self.config.eval.every) > LONG_WAIT:
            with exclude_from_timer(self.timer):
                self.scoring.try_out()

    @property
    def is_time_to_evaluate(self) -> bool:
        return bool(self.config.eval.splits) and self.progress.is_due(self.config.eval.every)

    def evaluate(self) -> None:
        self.scores, self.is_best = self.scoring(is_last=self.progress.done == 1)
        wait_for_all()

    def log(self) -> None:
        row: dict[str, Any] = self.scores
        self.scores = {}
        if self.progress.is_due(self.config.log.every) or self.is_finished:
            row = self.statistics.training_row(self.timer.get_time(), self.progress.examples, self.agreed.waited) | row
        if row:
            self.statistics.remember(row)
            row = {"step": self.progress.step, **row, "train_seconds": self.timer.get_time()}
            self.run_log.write(row, self.progress.done)

    def save(self) -> None:
        """Starts a checkpoint if one is due. Steps that are not finite must not push out the last good one."""
        settings = self.config.checkpoint
        is_due = self.agreed.save or self.progress.is_due(settings.every) or self.progress.is_due(settings.keep_every)
        is_latest = self.is_ending or bool(is_due and not self.gradients.guard.bad_steps)
        if is_latest or self.is_best:
            with exclude_from_timer(self.timer):
                self._require_unchanged_frozen()
                self.has_drifted = self.has_drifted or warn_of_drift(self.task)
                self.checkpoints.save(self.progress.step, is_latest, self.is_best)
                self._write_summary("running")
                wait_for_all()
            self.last_save = time.monotonic()
        self.checkpoints.raise_if_failed()

    def finish(self) -> dict[str, Any]:
        """Returns the summary, on every process."""
        if self.was_finished:
            summary = read_json(self.folder.path / "summary.json")
        else:
            self.timer.pause()
            self.checkpoints.wait()
            if self.is_finished:
                if not self.statistics.has_had_items:
                    raise RunError("no step had anything to learn from: the count of the loss was always 0")
                checksums = save_final_weights(self.folder.path, self.task, self.optimizers, self.ema)
                export_task(self.folder.path, self.task, self.progress.last_done)
                summary = self._write_summary("finished", checksums=checksums)
            else:
                summary = self._write_summary("stopped")
            self.run_log.close(summary["status"])
        say_summary(self.folder.path, summary, self.stop.command_to_continue(self.folder.path))
        return summary

    @property
    def is_finished(self) -> bool:
        return self.progress.done == 1 or self.best.out_of_patience

    @property
    def is_ending(self) -> bool:
        return self.is_finished or self.agreed.stop > 0

    def _require_unchanged_frozen(self) -> None:
        if frozen_checksum(self.task) != self.frozen:
            raise UserError(
                "a weight or a batch statistic under freeze_pretrained has changed, and checkpoints would lack it. "
                "For a part that will change, use requires_grad_(False) instead"
            )

    def _load(self) -> Iterator[Batch]:
        batches = self.loader.load(self.accelerator.device, self.progress.examples, self.progress.position)
        self.on_exit.callback(batches.close)  # which ends the workers
        return profiled(batches, self.config.log.profile, self.folder.path / "trace.json")

    def _tell_task(self) -> None:
        vars(self.task)["run_info"] = RunInfo(self.progress.step, self.progress.done, self.folder.path)

    def _resume(self) -> None:
        folder, progress = self.folder, self.progress
        if checkpoint := folder.start:

            def load_task(strict: bool) -> None:
                load_weights(self.task, checkpoint_format.read(checkpoint, "task", lazily=True), strict)

            restore(checkpoint, {"progress": progress})
            replay_last_step(
                self.task, load_task, RunInfo(progress.step, progress.done, folder.path), progress.last_done
            )
            restore(checkpoint, self.state)
        if self.is_finished and (folder.has_changed or folder.branch):
            source, limit = folder.branch or folder.path, "the budget" if progress.done == 1 else "train.patience"
            raise UserError(f"{source} has no steps left that the changes could apply to: raise {limit} too")
        self.first_step = progress.step
        self.statistics.mark = (self.timer.get_time(), progress.examples, 0.0, 0.0)

    def _open_folder(self) -> None:
        config, folder, step = self.config, self.folder, self.progress.step
        self.stop.listen()
        folder.begin(self.task.assets, branched_from=folder.origin, frozen=self.frozen, **self.set_up.facts)
        self._tell_task()
        self.checkpoints = Checkpoints(folder.path, self.state, config.checkpoint.keep, config.checkpoint.keep_every)
        self.last_save = time.monotonic()
        self._announce()
        if folder.branch and is_main_process():
            branches.inherit_log(folder.branch, folder.path, step)
        self._write_summary("running")
        self.run_log = RunLog(folder.path, step, self.progress.done, config, config.log.trackers)
        self.on_exit.enter_context(on_failure(self._record_failure))
        best = from_main(lambda: branches.missing_best(folder.path, folder.origin, self.best.step))
        if folder.branch and not best:
            self.best.forget()
        # A branch must not need its parent, and the last launch may have been cut off between its saves.
        if folder.branch or (step and (self.is_finished or self.progress.is_due(config.checkpoint.keep_every))):
            self.checkpoints.save(step, latest=True, best=False)
            self.checkpoints.wait()
        if best:
            from_main(lambda: branches.inherit_best(Path(best), folder.path))

    def _announce(self) -> None:
        batch_size = self.loader.settings.batch_size
        layout = layout_of(self.accelerator, is_fsdp(self.task), self.loader.shares(batch_size), self.progress.step)
        if is_main_process():
            record_launch(self.folder.path, self.stop.command, layout)
        datasets = {split: each[0].dataset for split, each in self.evaluator.loaders.items() if each}
        say_header(self.folder.path, layout, batch_size, *self._params(), {"train": self.loader.dataset} | datasets)

    def _params(self) -> tuple[int, int]:
        """Those that the run saves, and the frozen pretrained ones."""
        return get_param_count(self.task) - (frozen := frozen_count(self.task)), frozen

    def _summary(self, status: str, **extra: Any) -> dict[str, Any]:
        progress, best = self.progress, self.best
        return {
            "status": status,
            **extra,
            "step": progress.step,
            "done": progress.done,
            "last_done": progress.last_done,
            "branched_from": self.folder.origin,
            "world_size": self.accelerator.num_processes,
            "params": self._params()[0],
            "train_seconds": self.timer.get_time(),
            "eval_seconds": self.evaluator.timer.get_time(),
            "wall_seconds": self.statistics.wall_seconds,
            "val_count": self.evaluator.count,
            "best": {"metric": best.metric, "value": best.value, "step": best.step},
            "metrics": self.statistics.latest,
        }

    def _write_summary(self, status: str, **extra: Any) -> dict[str, Any]:
        summary = self._summary(status, **extra)
        if is_main_process():
            write_json(self.folder.path / "summary.json", summary)
        return {"format": checkpoint_format.FORMAT, **summary}

    def _record_failure(self, failure: Failure) -> None:
        is_early = self.progress.step <= 1 or self.progress.seconds < LONG_WAIT
        has_results = self.folder.exists or self.checkpoints.writing or list_checkpoints(self.folder.path, LATEST, BEST)
        is_false_start = failure.status == 2 and is_early and not has_results
        if not is_false_start:
            write_failure(self.folder.path, self._summary("failed", error=failure.cause))
        self.run_log.close("failed")
        if is_false_start and is_main_process():
            self.folder.discard()
        self.checkpoints.wait_after_failure(failure)
