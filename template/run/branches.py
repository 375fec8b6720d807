"""What a branch takes over from its parent's folder, which it only reads."""

import shutil
from pathlib import Path

from . import checkpoint_format
from .checkpoints import BEST, LATEST, list_checkpoints, run_of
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


def missing_best(run: Path, origin: str | None, best_step: int) -> str | None:
    """The parent's checkpoint that is the branch's best, if the branch lacks it and the parent still has it."""
    if not origin or list_checkpoints(run, BEST):
        return None
    candidates = [run_of(Path(origin)) / kind / f"step-{best_step}" for kind in (BEST, LATEST)]
    return next(map(str, filter(checkpoint_format.is_intact, candidates)), None)


def inherit_best(best: Path, run: Path) -> None:
    checkpoint_format.publish(
        checkpoint_format.duplicate(best, run / BEST / f".partial-{best.name}"), run / BEST / best.name
    )
