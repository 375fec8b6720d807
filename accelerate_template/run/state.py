"""All that a checkpoint holds, and the way back from one.

`RunFolder` has found the checkpoint, and `Setup` has built the task from the run's assets. `resume` does the rest.
"""

from collections.abc import Container, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import torch
from torch import nn

from ..console import note, warn
from ..data.datasets import Feed
from ..errors import UserError
from ..log.window import MetricWindow, phase_key
from ..model.frozen import frozen_checksum, plain_state, refresh_frozen_copies
from ..model.modes import Switches
from ..model.modules import named_tensors, plain_name
from ..model.serialize import pack
from ..model.tensor_files import StoredTensor, read_like, read_whole
from ..model.weights import load_weights
from ..step.evaluation_weights import EvaluationWeights
from ..step.gradients import GradientAccumulator
from ..step.kept import Kept
from ..step.optimizers import PhaseOptimizer
from ..step.schedulers import TaskSchedulers
from ..step.trained import WeightAverage, redo_before_step
from ..store.checkpoint import ORDERS, Checkpoint, run_of
from .setup import Setup

NOT_OF_THE_ORDER = ("optim.", "schedule.", "clip.", "ema.", "train.")  # keys under which an epoch's order goes on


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
    ema: WeightAverage | None
    timer: Timer
    extra: Mapping[str, object]


class State:
    """Each part is a module, or has `state_dict` and `load_state_dict`. Its name is the one in the checkpoint."""

    def __init__(
        self, setup: Setup, parts: Parts, gradients: GradientAccumulator, window: MetricWindow, calls: object
    ) -> None:
        self.setup, task, loader = setup, setup.task, setup.loader
        with_clippers = zip(parts.optimizers, parts.clippers, strict=True)
        schedulers, feed = TaskSchedulers(task), loader.dataset if isinstance(loader.dataset, Feed) else None
        sources = [
            feed and feed.iterable,
            getattr(loader.dataset, "loader", None),
            setup.rollouts and setup.rollouts.rollouts.collect,
        ]
        self.kept = Kept(task, parts.optimizers, [*schedulers.schedulers.values(), *sources, *parts.extra.values()])
        ours = {
            "task": task,
            "ema": parts.ema,
            "gradients": gradients,
            "timer": parts.timer,
            **{phase_key("optimizers", optimizer.phase): optimizer for optimizer in parts.optimizers},
            **{phase_key("clipper", optimizer.phase): clipper for optimizer, clipper in with_clippers},
            "schedulers": schedulers,
            "used": EvaluationWeights(task, parts.optimizers),
            "progress": setup.progress,
            "best": setup.best,
            "evaluation": setup.evaluator,
            "tracker": window,
            "switches": Switches(task),
            "data": feed,
            "order": loader.order if loader.settings.has_own_order else None,
            "run/rollouts": setup.rollouts,  # no keyword of the user's can be these
            "run/link": task.run_link,
            "run/loader": loader,
            "run/kept": self.kept,
            "run/calls": calls,
        }
        if taken := sorted(parts.extra.keys() & ours.keys()):
            raise UserError(f"checkpoints already hold a {taken[0]!r}. Give yours another name")
        self.parts: dict[str, Any] = {name: part for name, part in {**ours, **parts.extra}.items() if part is not None}

    def state_dict(self, names: Container[str] | None = None) -> dict[str, Any]:
        return {
            name: plain_state(part) if isinstance(part, nn.Module) else part.state_dict()
            for name, part in self.parts.items()
            if names is None or name in names
        }

    def require_saveable(self) -> None:
        pack(self.state_dict())

    def resume(self) -> None:
        """Loads every part from the checkpoint that this launch goes on from, if there is one."""
        setup, folder, task = self.setup, self.setup.folder, self.setup.task
        if folder.start:
            checkpoint = Checkpoint(folder.start).keep_open()

            def load_task(strict: bool) -> None:
                load_weights(task, checkpoint.read("task", lazily=True), strict)

            # `before_step` sets the task's ramps, and may add modules. It must know the step, and what it does to
            # saved state must be undone, so it runs between two restores.
            self._restore(checkpoint, ["progress", "run/rollouts", "run/link"])
            setup.tell_task()
            setup.loader.order.folder = run_of(folder.start) / ORDERS
            redo_before_step(task, load_task, task.run_info, setup.progress.last_done)
            has_other_order = any(not line.startswith(NOT_OF_THE_ORDER) for line in folder.changes)
            left_out = ["run/rollouts", "order"] if has_other_order else ["run/rollouts"]
            self._restore(checkpoint, [name for name in self.parts if name not in left_out])
            if setup.has_new_reference:
                note(f"the run had no frozen copy, so the reference is the model of step {setup.progress.step}")
                refresh_frozen_copies(task)
                setup.facts["reference"] = self.kept.first_copies = frozen_checksum(task, of_copies=True)
        if folder.changes or folder.branch:
            task.run_link.wants_to_end = False
            self._require_steps_left()

    def _restore(self, checkpoint: Checkpoint, names: list[str]) -> None:
        """Loads those of these parts that the checkpoint has. Under FSDP, a rank reads only its own rows."""
        for name in filter(self.parts.__contains__, names):
            part = self.parts[name]
            is_module = isinstance(part, nn.Module)
            is_lazy = is_module or getattr(part, "reads_lazily", False)
            state = self._read_ema(checkpoint) if name == "ema" else checkpoint.read(name, is_lazy)
            if state is None and name.startswith("optimizers"):
                warn(f"{checkpoint.folder} has no {name}, so these begin afresh")
            try:
                if state is not None:
                    load_weights(part, state) if is_module else part.load_state_dict(state)
            except (KeyError, ValueError) as error:
                raise UserError(f"{checkpoint.folder}: the saved {name} does not fit this config: {error}") from None

    def _read_ema(self, checkpoint: Checkpoint) -> dict[str, Any]:
        """Returns tensors that are sharded as the task's are, so that the EMA needs to know no files."""
        state = checkpoint.read("ema", lazily=True)
        if state is None:  # it was turned on since, and begins at the weights
            state = {f"module.{key}": value for key, value in checkpoint.read("task", lazily=True).items()}
            state["_extra_state"] = torch.tensor(0)
        for name, tensor in named_tensors(self.setup.task).items():
            if isinstance(value := state.get(key := f"module.{plain_name(name)}"), StoredTensor):
                state[key] = read_like(value, tensor)
        return read_whole(state)

    def _require_steps_left(self) -> None:
        setup, folder = self.setup, self.setup.folder
        if setup.is_finished and not setup.progress.is_pending and not setup.config.run.replay:
            limit = "the budget" if setup.progress.done == 1 else "train.patience"
            problem = f"{folder.branch or folder.path} has no steps left that the changes could apply to"
            raise UserError(f"{problem}: raise {limit} too")
