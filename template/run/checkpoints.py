"""Saves a run's state in the background, keeps the newest and the best, and finds the one to continue from."""

import re
import shutil
import time
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch
from torch import nn

from ..utils import UserError, failures, is_main_process, warn
from ..utils.files import sync
from ..utils.weights import load_weights, plain_state
from . import checkpoint_format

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
        if state is None and name == "ema":  # it was turned on since, and begins at the weights
            weights = checkpoint_format.read(checkpoint, "task")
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

    def save(self, step: int, latest: bool, best: bool) -> None:
        """Returns when the state is copied. Every process must call this."""
        self.wait()
        content = checkpoint_format.snapshot(state_of_parts(self.parts))
        if is_main_process():
            self.writing = self.writer.submit(self._write, step, [BEST] * best + [LATEST] * latest, content)
            failures.clean_ups.append(self.wait)

    def wait(self, *_: object) -> None:
        writing, self.writing = self.writing, None
        if writing:
            failures.clean_ups.remove(self.wait)
            writing.result()

    def raise_if_failed(self) -> None:
        if self.writing and self.writing.done():
            self.wait()

    def _write(self, step: int, kinds: list[str], content: checkpoint_format.Snapshot) -> None:
        sync(self.run / "metrics.jsonl")  # its lines up to this step are never written again
        for kind in kinds:
            for_good = kind == LATEST and self.keep_every is not None and step % self.keep_every == 0
            checkpoint_format.write(self.run / kind / f"step-{step}", content, for_good)
            for old in list_checkpoints(self.run, kind)[self.keep[kind] :]:
                if not (old / checkpoint_format.KEEP).exists():
                    checkpoint_format.remove(old)
            for leftover in (self.run / kind).glob(".partial-*"):
                shutil.rmtree(leftover)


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
