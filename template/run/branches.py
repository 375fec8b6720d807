"""What a branch takes over from its parent's folder, which it only reads."""

import shutil
from pathlib import Path

from . import checkpoint_format
from .checkpoints import BEST, run_of
from .media import find_media


def inherit_log(checkpoint: Path, run: Path, step: int) -> None:
    """The curve so far. Opening the log cuts it at the step."""
    parent = run_of(checkpoint)
    if (parent / "metrics.jsonl").exists():
        shutil.copyfile(parent / "metrics.jsonl", run / "metrics.jsonl")
    for its_step, _, file in find_media(parent):
        if its_step <= step:
            copy = run / file.relative_to(parent)
            copy.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(file, copy)


def parents_best(checkpoint: Path, best_step: int) -> Path | None:
    """The checkpoint that was best at the branch's step, unless the parent has replaced it since."""
    candidates = [run_of(checkpoint) / BEST / f"step-{best_step}", checkpoint.with_name(f"step-{best_step}")]
    return next(filter(checkpoint_format.is_intact, candidates), None)


def inherit_best(best: Path, run: Path) -> None:
    checkpoint_format.publish(
        checkpoint_format.duplicate(best, run / BEST / f".partial-{best.name}"), run / BEST / best.name
    )
