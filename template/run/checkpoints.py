"""Saves a run's state in the background, keeps the newest and the best, and finds the one to continue from."""

import re
import shutil
import time
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

from torch import nn

from ..utils import UserError, is_main_process
from ..utils.files import sync
from ..utils.weights import load_weights, plain_state
from . import checkpoint_format, failures
from .console import warn

LATEST, BEST = "checkpoints", "best"


def list_checkpoints(run: Path, *kinds: str) -> list[Path]:
    """The newest first."""
    found = [path for kind in kinds for path in (run / kind).glob("step-*") if re.fullmatch(r"step-\d+", path.name)]
    return sorted(found, key=lambda path: -int(path.name.removeprefix("step-")))


def newest_intact(run: Path) -> Path | None:
    """Where to continue. The best checkpoint counts too, so that it is never ahead of the run."""
    for folder in list_checkpoints(run, LATEST, BEST):
        if checkpoint_format.is_intact(folder):
            return folder
        aside = folder.rename(folder.with_name(f"damaged-{folder.name}-{time.time_ns()}"))
        warn(f"{folder} is damaged, so the run continues from before it. It is now {aside.name}")
    return None


def restore(checkpoint: Path, parts: dict[str, Any]) -> None:
    for name, part in parts.items():
        if part is None:
            continue
        state = checkpoint_format.read(checkpoint, name)
        try:
            if state is None and name == "ema":  # it was turned on with run.allow_changes
                load_weights(part.module, checkpoint_format.read(checkpoint, "task"))
            elif state is not None:
                load_weights(part, state) if isinstance(part, nn.Module) else part.load_state_dict(state)
        except (KeyError, ValueError) as error:
            raise UserError(f"{checkpoint}: the saved {name} does not fit this config: {error}") from None


class Checkpoints:
    def __init__(self, run: Path, parts: dict[str, Any], keep: int) -> None:
        """`parts` are modules, and other things with `state_dict` and `load_state_dict`."""
        self.run, self.keep = run, {LATEST: keep, BEST: 1}
        self.parts = {name: part for name, part in parts.items() if part is not None}
        self.writer = ThreadPoolExecutor(1)
        self.writing: Future[None] | None = None
        failures.clean_ups.append(lambda cause: self.wait())

    def save(self, step: int, latest: bool, best: bool) -> None:
        """Returns when the state is copied. Every process must call this."""
        self.wait()
        state = {
            name: plain_state(part) if isinstance(part, nn.Module) else part.state_dict()
            for name, part in self.parts.items()
        }
        content = checkpoint_format.snapshot(state)
        if is_main_process():
            self.writing = self.writer.submit(self._write, step, [BEST] * best + [LATEST] * latest, content)

    def wait(self) -> None:
        writing, self.writing = self.writing, None
        if writing:
            writing.result()

    def raise_if_failed(self) -> None:
        if self.writing and self.writing.done():
            self.wait()

    def _write(self, step: int, kinds: list[str], content: checkpoint_format.Snapshot) -> None:
        sync(self.run / "metrics.jsonl")  # its lines up to this step are never written again
        for kind in kinds:
            checkpoint_format.write(self.run / kind / f"step-{step}", content)
            for old in list_checkpoints(self.run, kind)[self.keep[kind] :]:
                checkpoint_format.remove(old)
            for leftover in (self.run / kind).glob(".partial-*"):
                shutil.rmtree(leftover)
