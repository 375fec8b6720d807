"""One launch of a run: claims its folder, builds its task, and chooses the kind of loop."""

import functools
import io
import sys
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, redirect_stdout, suppress
from typing import TYPE_CHECKING

from ..config.loading import load_config
from ..config.schema import Config
from ..data.cache import caching_lookups
from ..data.samples import other_examples, samples_of
from ..data.seeds import fork_rng
from ..distributed.rendezvous import run_on_main
from ..distributed.shutdown import on_failure, this_process
from ..distributed.stopping import StopRequest
from ..errors import UserError
from ..files import digest
from ..log.display import say_summary
from ..log.launches import earlier_code
from ..log.trackers import require_trackers
from ..model.large_models import without_weights
from ..ranks import is_distributed
from ..step.optimizers import PhaseOptimizer
from ..step.schedulers import has_own_scheduler
from ..step.splits import open_splits
from ..step.trained import WeightAverage
from ..store.folder import RunFolder
from ..store.records import Json, read_json, with_remembered_size
from ..task import Task, build_task
from . import checks
from .loop import Loop
from .overfit import OverfitCheck, config_for_overfit
from .replay import Replay, config_for_replay
from .run import Run
from .setup import Setup
from .state import Parts, Timer

if TYPE_CHECKING:
    from accelerate import Accelerator


@contextmanager
def launch_run(config: Config, accelerator: "Accelerator") -> Iterator["Launch"]:
    """Claims the run folder. Afterwards the process is as it was, so a notebook or a tuner can launch another."""
    with fork_rng(accelerator.device), caching_lookups(), ExitStack() as on_exit:
        launch = Launch(config, accelerator, on_exit)
        try:
            yield launch
        except Exception as error:
            if isinstance(launch.run, Run):
                launch.run.after_fault(error)
                if vars(error).get("micro_batch_size") and not is_distributed():
                    launch.ask_for_restart()
            raise
        if launch.run:  # in case train.py has not called it
            launch.run.finish()


@contextmanager
def _closing(folder: RunFolder) -> Iterator[None]:
    """After a fault a bucket stays open until the run has recorded it, which among several ranks is at the very end."""
    try:
        with on_failure(lambda _: folder.close()):
            yield
    finally:
        folder.release()
    folder.close()


class Launch:
    """A run whose folder is claimed, and whose task is built when it is first asked for. Nothing is written yet."""

    def __init__(self, config: Config, accelerator: "Accelerator", on_exit: ExitStack) -> None:
        self.accelerator, self.on_exit = accelerator, on_exit
        self.stop = on_exit.enter_context(closing(StopRequest(config.run.time_limit)))
        self.asked, restart = config, this_process.restarts.pop(config.model_dump_json(), None)
        if restart:
            config, self.stop.started = restart
        self.folder = RunFolder(config)
        on_exit.enter_context(_closing(self.folder))
        config = with_remembered_size(config, self.folder.path) if self.folder.exists else config
        self.config = config_for_replay(config_for_overfit(config.with_hold_out(self.folder.hold_out)))
        self.run: Loop | None = None

    @property
    def is_finished(self) -> bool:
        """Whether an earlier launch has finished the run, so that there is nothing to train."""
        return self.folder.is_finished

    def summary(self) -> Json:
        """Prints the summary of a finished run, and returns it."""
        summary = read_json(self.folder.path / "summary.json")
        doubt = run_on_main(lambda: "; ".join(filter(None, [earlier_code(self.folder.path), self._earlier_data()])))
        say_summary(self.folder.path, summary, doubt=doubt)
        return summary | ({"outdated": doubt} if doubt else {})

    def _earlier_data(self) -> str:
        """No checksum covers the files of a task that finds its own, so this opens them."""
        record, splits = (
            self.folder.saved,
            [split for split in ("train", "val") if split in self.folder.saved["examples"]],
        )
        if record["data"]["data.path"] or not splits:
            return ""
        with suppress(Exception), without_weights(), redirect_stdout(io.StringIO()):  # the data may be gone
            task = build_task(self.config, record["assets"])
            datasets = open_splits(task, splits, self.config.seed if record["seeds_data"] else None).datasets
            if changes := other_examples(record["examples"], samples_of(datasets)):
                return f"of earlier data: {changes[0]}"
        return ""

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

    def ask_for_restart(self) -> None:
        """The next launch of this config in this process goes on with this run, also if it has no run.dir."""
        config = self.folder.config
        run = config.run.model_copy(update={"dir": config.run.dir or str(self.folder.path)})
        this_process.restarts[self.asked.model_dump_json()] = config.model_copy(update={"run": run}), self.stop.started

    def _is_schedule_open(self) -> bool:
        """Tells whether neither the user nor an earlier launch has chosen schedule.kind."""
        is_set = "kind" in self.folder.config.schedule.model_fields_set
        return not (is_set or self.folder.exists or self.folder.branch)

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
        parts = Parts(optimizers, clippers, ema, timer, extra)
        calling = sys._getframe(1).f_code
        loop_code = digest([calling.co_code.hex(), calling.co_names]) if check_calls else None
        if self._is_schedule_open() and has_own_scheduler(self.task, optimizers):
            self.setup.turn_schedule_off()
            for optimizer in optimizers:
                optimizer.ignores_schedule = True
        if self.config.train.decay_all:
            checks.check_decay_all(parts.optimizers)
        if not self.setup.optim.was_read:
            with suppress(UserError):  # a project need not have a default config
                checks.warn_of_unused_optim(self.setup.optim, load_config().optim)
        if self.config.train.overfit:
            self.run = OverfitCheck(self.setup, parts, loop_code)
        elif self.config.run.replay:
            self.run = Replay(self.setup, parts, self.on_exit)
        else:
            self.run = Run(self.setup, parts, loop_code, self.stop, self.on_exit)
        self.on_exit.callback(self.run.abandon_step)
        return self.run
