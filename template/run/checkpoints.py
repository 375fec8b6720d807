"""Saves a run's state in the background, keeps the newest and the best, and finds the one to continue from."""

import math
import os
import re
import secrets
import shutil
import time
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from itertools import takewhile
from pathlib import Path
from typing import Any

import torch
from torch import nn

from ..utils import RunError, UserError, failures, get_rank, get_world_size, is_main_process, warn
from ..utils.files import sync
from ..utils.rendezvous import from_all, from_main, job_has_failed
from ..utils.weights import load_weights, plain_state
from . import checkpoint_format
from .claims import require_own

LATEST, BEST = "checkpoints", "best"


def list_checkpoints(run: Path, *kinds: str) -> list[Path]:
    """The newest first."""
    found = [path for kind in kinds for path in (run / kind).glob("step-*") if re.fullmatch(r"step-\d+", path.name)]
    return sorted(found, key=lambda path: -step_of(path))


def step_of(checkpoint: Path) -> int:
    return int(checkpoint.name.removeprefix("step-"))


def first_intact(folders: list[Path]) -> Path | None:
    """All processes must call this, as each checks a share of the files."""
    return next((folder for folder in folders if all(from_all(partial(_has_own_share, folder)))), None)


def _has_own_share(folder: Path) -> bool:
    return checkpoint_format.is_intact(folder, get_rank(), get_world_size())


def newest_intact(run: Path) -> Path | None:
    """Where to continue. The best checkpoint counts too, so that it is never ahead of the run."""
    folders = [Path(name) for name in from_main(lambda: list(map(str, list_checkpoints(run, LATEST, BEST))))]
    newest = first_intact(folders)
    if folders and not newest:
        raise UserError(f"every checkpoint of {run} is damaged. Restore one, or choose another run.dir to start again")
    for folder in takewhile(lambda each: each != newest, folders) if is_main_process() else ():
        warn(f"{folder} is damaged, so the run continues from before it")
        try:
            folder.rename(folder.with_name(f"damaged-{folder.name}-{time.time_ns()}"))
        except OSError as error:
            warn(f"cannot set {folder} aside: {error.strerror}")
    return newest


def restore(checkpoint: Path, parts: dict[str, Any]) -> None:
    for name, part in parts.items():
        if part is None:
            continue
        lazily = isinstance(part, nn.Module) or getattr(part, "reads_lazily", False)  # then it reads only its rows
        state = checkpoint_format.read(checkpoint, name, lazily)
        if state is None and name == "ema":  # it was turned on since, and begins at the weights
            weights = checkpoint_format.read(checkpoint, "task", lazily)
            state = {f"module.{key}": value for key, value in weights.items()} | {"_extra_state": torch.tensor(0)}
        if state is None and name.startswith("optimizers"):
            warn(f"{checkpoint} has no {name}, so these begin afresh")
        try:
            if state is not None:
                load_weights(part, state) if isinstance(part, nn.Module) else part.load_state_dict(state)
        except (KeyError, ValueError) as error:
            raise UserError(f"{checkpoint}: the saved {name} does not fit this config: {error}") from None


class Checkpoints:
    def __init__(self, run: Path, parts: dict[str, Any], keep: int, keep_every: int | None = None) -> None:
        """`parts` are modules, and other things with `state_dict` and `load_state_dict`."""
        self.run, self.keep, self.keep_every = run, {LATEST: keep, BEST: 1}, keep_every
        self.parts = parts
        self.writer = ThreadPoolExecutor(1)
        self.writing: Future[None] | None = None
        self.launch = from_main(lambda: secrets.token_hex(4))  # so that no part of an earlier one is taken for ours
        self.failed_at = math.inf
        self.spared: set[Path] = set()

    def save(self, step: int, latest: bool, best: bool) -> None:
        """Returns when the state is copied. Every process must call this."""
        self.wait()
        content = checkpoint_format.snapshot(state_of_parts(self.parts))
        self.writing = self.writer.submit(self._write, step, [BEST] * best + [LATEST] * latest, content)
        failures.clean_ups.append(self.wait_after_failure)

    def wait(self) -> None:
        """Ends at the same time on all processes, so that none then waits in a collective for another's disk."""
        if self.writing:
            self.writing.exception()
            failures.clean_ups.remove(self.wait_after_failure)
            writing, self.writing = self.writing, None
            writing.result()

    def raise_if_failed(self) -> None:
        if self.writing and self.writing.done():
            self.wait()

    def wait_after_failure(self, _: object) -> None:
        self.failed_at = min(self.failed_at, time.monotonic())
        if writing := self.writing:
            writing.exception()

    def _must_give_up(self) -> bool:
        """After a failure, the others' parts may still come."""
        if job_has_failed():
            self.failed_at = min(self.failed_at, time.monotonic())
        return time.monotonic() > self.failed_at + failures.PATIENCE / 2

    def _write(self, step: int, kinds: list[str], content: checkpoint_format.Snapshot) -> None:
        folders = [self.run / kind / f"step-{step}" for kind in kinds]
        try:
            require_own(self.run)
            written = checkpoint_format.write(folders[-1], content, self.launch, self._must_give_up)
            if is_main_process():
                self._publish(written, folders, step)
            else:
                checkpoint_format.wait_until(lambda: folders[-1].exists() and not written.exists(), self._must_give_up)
        except OSError as error:
            require_own(self.run)
            for kind in kinds if is_main_process() else ():
                self._remove_leftovers(kind, step)
            raise RunError(f"cannot write {folders[-1]}: {error.strerror}. Earlier checkpoints are intact.") from None

    def _publish(self, written: Path, folders: list[Path], step: int) -> None:
        require_own(self.run)
        sync(self.run / "metrics.jsonl")  # its lines up to this step are never written again
        for folder in folders[:-1]:
            checkpoint_format.publish(checkpoint_format.duplicate(written, folder.with_name(written.name)), folder)
        if folders[-1].parent.name == LATEST and self.keep_every and step % self.keep_every == 0:
            (written / checkpoint_format.KEEP).touch()
        checkpoint_format.publish(written, folders[-1])
        for kind in (folder.parent.name for folder in folders):
            earlier = [each for each in list_checkpoints(self.run, kind) if step_of(each) <= step]
            for old in earlier[self.keep[kind] :]:
                self._remove(old)
            self._remove_leftovers(kind)

    def _remove(self, old: Path) -> None:
        if old in self.spared or os.path.exists(old / checkpoint_format.KEEP):
            return
        try:
            checkpoint_format.remove(old)
        except OSError as error:
            self.spared.add(old)
            warn(f"cannot remove the old checkpoint {old}: {error.strerror or error}")

    def _remove_leftovers(self, kind: str, failed_step: int | None = None) -> None:
        for leftover in (self.run / kind).glob(".partial-*"):
            # Another process may have begun this launch's next checkpoint.
            if not leftover.name.endswith(self.launch) or leftover.name == f".partial-step-{failed_step}-{self.launch}":
                shutil.rmtree(leftover, ignore_errors=True)


def state_of_parts(parts: dict[str, Any]) -> dict[str, Any]:
    return {
        name: plain_state(part) if isinstance(part, nn.Module) else part.state_dict()
        for name, part in parts.items()
        if part is not None
    }


def run_of(path: Path) -> Path:
    """The run folder that a path is, or that it is a checkpoint of."""
    return path.resolve().parents[1] if is_checkpoint(path) else path


def is_checkpoint(path: Path) -> bool:
    return path.resolve().parent.name in (LATEST, BEST) and not (path / "config.yaml").exists()


def require_intact(checkpoint: Path, key: str) -> None:
    if not is_checkpoint(checkpoint) or not checkpoint.is_dir():
        raise UserError(f"{key}: {checkpoint} is not a checkpoint folder, such as RUN/checkpoints/step-500")
    if not checkpoint_format.is_intact(checkpoint):
        raise UserError(f"{key}: {checkpoint} is damaged")
