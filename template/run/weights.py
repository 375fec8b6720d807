"""A run's trained weights: written when it finishes, and loaded for evaluation, prediction or a notebook."""

from collections.abc import Sequence
from pathlib import Path

from ..task import Task, build_task
from ..utils import EMA, UserError, is_main_process, load_model, save_model
from ..utils.rendezvous import from_main
from ..utils.weights import load_weights
from . import checkpoint_format
from .changes import warn_of_a_new_split
from .checkpoints import BEST, LATEST, list_checkpoints
from .console import warn
from .files import read_json, read_run

WEIGHTS = ("final", "best", "ema")


def save_weights(run: Path, task: Task, ema: EMA | None) -> None:
    """Every process must call this."""
    save_model(task.exported, run / "model.safetensors")
    if ema:
        save_model(ema.module.exported, run / "ema.safetensors")
    elif is_main_process():  # of an earlier finish, before the EMA was turned off
        (run / "ema.safetensors").unlink(missing_ok=True)
    if type(task).export is not Task.export:  # it gets a whole model, even if this one is sharded
        from_main(lambda: _load_file(build_task(task.config, task.assets), run / "model.safetensors").export(run))


def load_task(run: str | Path, weights: str = "final", overrides: Sequence[str] = ()) -> Task:
    """The trained task, on the CPU and in eval mode. `weights` is "final", "best" or "ema".

    A run's config names the classes to build, so load only runs that you trust.
    """
    run = Path(run).expanduser()
    config, saved = read_run(run, list(overrides))
    task = build_task(config, saved["assets"])
    load_run_weights(task, run, weights)
    return task.eval()


def load_run_weights(task: Task, run: Path, weights: str = "final") -> None:
    if weights not in WEIGHTS:
        raise UserError(f"weights should be one of {', '.join(WEIGHTS)}, but is {weights!r}")
    warn_of_a_new_split(trained := read_run(run)[0], task.config)
    if weights == "ema" and trained.ema.decay is None:
        raise UserError(f"{run} has no EMA: its ema.decay is null")
    if weights != "best" and read_json(run / "summary.json").get("status", "finished") == "finished":
        _load_file(task, run / ("ema.safetensors" if weights == "ema" else "model.safetensors"))
        return
    found = list_checkpoints(run, BEST) if weights == "best" else list_checkpoints(run, LATEST, BEST)
    if not (checkpoint := next(filter(checkpoint_format.is_intact, found), None)):
        raise UserError(f"{run} has no intact {'best ' * (weights == 'best')}checkpoint")
    if weights != "best":
        warn(f"{run} is not finished, so the weights are those of {checkpoint.name}")
    if weights == "ema":
        state = checkpoint_format.read(checkpoint, "ema")
        load_weights(task, {key.removeprefix("module."): state[key] for key in state if key.startswith("module.")})
    else:
        load_weights(task, checkpoint_format.read(checkpoint, "task"))


def _load_file(task: Task, file: Path) -> Task:
    load_model(task.exported, file)
    return task
