"""A run's trained weights, loaded for evaluation, prediction, a notebook or another run."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch

from ..task import RunInfo, Task, build_task, overrides
from ..training.loaders import open_splits
from ..utils import UserError, warn
from ..utils.arguments import WEIGHT_KINDS
from ..utils.frozen import frozen_checksum
from ..utils.seeds import derive_seed, keeping_generators, reseed
from ..utils.shards import local_part, shard_like
from ..utils.targets import apply_average
from ..utils.weights import load_weights, named_tensors, plain_name, read_weights
from . import checkpoint_format
from .changes import warn_of_a_new_split
from .checkpoints import BEST, LATEST, is_checkpoint, list_checkpoints, require_intact, run_of
from .files import damaged_weights, read_json, read_run


def load_task(run: str | Path, weights: str = "final", overrides: Sequence[str] = ()) -> Task:
    """The trained task, on the CPU and in eval mode. `weights` is "final", "best", "ema" or "best-ema".

    A run's config names the classes to build, so load only runs that you trust.
    """
    run = run_of(source := Path(run).expanduser())
    config, saved = read_run(run, list(overrides))
    if overrides:
        warn_of_a_new_split(read_run(run)[0], config)
    with keeping_generators():
        task = build_task(config, saved["assets"])
        set_attributes_from_data(task, saved)
        load_trained(task, source, weights)
        return task.eval()


def set_attributes_from_data(task: Task, saved: dict[str, Any]) -> None:
    """Opens the training data again, if that left something on the task. `saved` is the run's task.json."""
    try:
        if saved.get("data_sets_attributes"):
            open_splits(task, ["train"], task.config.seed if saved["seeds_data"] else None)
    except (OSError, UserError) as error:
        warn(f'the task lacks what dataset("train") sets on it. `prepare` would keep that without the data: {error}')


def load_trained(task: Task, source: Path, weights: str) -> None:
    """From a run, or from one of its checkpoints."""
    run = run_of(source)
    if weights not in WEIGHT_KINDS:
        raise UserError(f"weights should be one of {', '.join(WEIGHT_KINDS)}, but is {weights!r}")
    summary, is_ema, steps = read_json(run / "summary.json"), weights.endswith("ema"), task.config.train.steps
    if weights == "best" and "_ema/" in (metric := str(summary.get("best", {}).get("metric"))):
        warn(f"the best checkpoint was chosen by {metric}, but `best` is not its average: that is `best-ema`")
    if is_checkpoint(source):
        require_intact(source, "the run to load")
    is_best, name = weights.startswith("best"), "ema" if is_ema else "model"
    if checkpoint := source if is_checkpoint(source) else _choose_checkpoint(run, summary, is_best, name):
        info, last_done = _place(checkpoint_format.read(checkpoint, "progress"), run, is_ema, steps)
        _load_with_ramps(task, lambda strict: _load_checkpoint(task, checkpoint, is_ema, strict), info, last_done)
    elif is_ema and not (run / "ema.safetensors").exists() and task.config.ema.decay is None:
        raise UserError(f"{run} has no EMA: its ema.decay is null")
    else:
        load_finished(task, run, name, *_place(summary, run, is_ema, steps))
    require_same_frozen(frozen_checksum(task), read_json(run / "task.json"), task.config.run.allow_changes)


def require_same_frozen(checksum: str | None, saved: dict[str, Any], is_allowed: bool) -> None:
    if saved.get("frozen") not in (None, checksum):
        problem = "the frozen pretrained weights have changed: they are not those that the run was trained with"
        if not is_allowed:
            raise UserError(f"{problem}. Restore them or, if this is meant, add run.allow_changes=true")
        warn(problem)


def load_initial_weights(task: Task, source: Path) -> None:
    """For train.init_from: the weights of a run or of a checkpoint, without the state of its training."""
    checkpoint: Path | None = source
    if is_checkpoint(source):
        require_intact(source, "train.init_from")
    else:
        checkpoint = _choose_checkpoint(source, read_json(source / "summary.json"), best=False)
    if not checkpoint:
        return _load_file(task, source / "model.safetensors")
    state, exported = checkpoint_format.read(checkpoint, "task", lazily=True), task.exported
    state.pop("_extra_state", None)
    prefix = "model." if exported is task.model else ""
    load_weights(exported, {key.removeprefix(prefix): value for key, value in state.items()})
    _lay_over(task, checkpoint_format.read(checkpoint, "used", lazily=True) or {})


def replay_last_step(task: Task, load: Callable[[bool], None], info: RunInfo, last_done: float) -> None:
    """Calls `before_step` as the last step did, for its ramps. Load again afterwards, to undo what else it does."""
    if overrides(task, "before_step"):
        load(False)  # it may add to the model, which only then fits
        task.run_info = info._replace(step=info.step - 1, done=last_done)
        reseed(derive_seed(task.config.seed, "before", info.step - 1), task.device)
        task.before_step(last_done)
    task.run_info = info


def _place(saved: dict[str, Any], run: Path, is_ema: bool, steps: int | None) -> tuple[RunInfo, float]:
    """Where a summary or a checkpoint's progress stands, and the `done` of its last step."""
    step = saved.get("step") or steps or 1
    done, last_done = saved.get("done", step / (steps or step)), saved.get("last_done", (step - 1) / (steps or step))
    return RunInfo(step, done, run, is_ema), last_done


def _choose_checkpoint(run: Path, summary: dict[str, Any], best: bool, name: str = "model") -> Path | None:
    """None where the final file of that name serves."""
    reason = "" if best else f"{run} is not finished"
    if not best and summary.get("status", "finished") == "finished":
        if not (damaged := damaged_weights(run, summary, f"{name}.safetensors")):
            return None
        reason = f"{damaged[0]} is missing or damaged"
    found = list_checkpoints(run, BEST) if best else list_checkpoints(run, LATEST, BEST)
    if not (checkpoint := next(filter(checkpoint_format.is_intact, found), None)):
        raise UserError(
            f"{reason}, and it has no intact checkpoint" if reason else f"{run} has no intact best checkpoint"
        )
    if reason:
        warn(f"{reason}, so the weights are those of {checkpoint.name}")
    return checkpoint


def _load_with_ramps(task: Task, load: Callable[[bool], None], info: RunInfo, last_done: float) -> None:
    try:
        if overrides(task, "before_step") or overrides(task, "set_extra_state"):
            task.optimizers()  # these may use what it makes, such as a scheduler
        replay_last_step(task, load, info, last_done)
    except Exception as error:  # it may need the training data, which is not opened here
        warn(f"before_step failed outside training, so ramps may have their first values: {error!r}")
    task.run_info = info
    load(True)


def load_finished(task: Task, run: Path, name: str, info: RunInfo, last_done: float) -> None:
    last = run / LATEST / f"step-{info.step}"
    has_own_state = overrides(task, "set_extra_state") and checkpoint_format.is_intact(last)
    if overrides(task, "set_extra_state") and not has_own_state:
        warn(f"{last} is missing or damaged, so the task may lack its extra state")

    def load(strict: bool) -> None:
        if has_own_state:  # which the final files lack
            load_weights(task, checkpoint_format.read(last, "task", lazily=True), strict=False)
        _load_file(task, run / f"{name}.safetensors", strict)

    _load_with_ramps(task, load, info, last_done)


def _load_file(task: Task, file: Path, strict: bool = True) -> None:
    weights, exported = read_weights(file, task), task.exported
    # compat: begin
    if (
        "_extra_state" in weights
        and overrides(task, "set_extra_state")
        and any(k.startswith("model.") for k in weights)
    ):
        exported = task
    # compat: end
    try:
        load_weights(exported, weights, strict)
    except UserError as error:
        raise UserError(f"cannot load {file}: {error}") from None


def _load_checkpoint(task: Task, checkpoint: Path, is_ema: bool, strict: bool) -> None:
    load_weights(task, checkpoint_format.read(checkpoint, "task", lazily=True), strict)
    if strict:
        other = checkpoint_format.read(checkpoint, "ema" if is_ema else "used", lazily=True)
        if is_ema and other is None:
            raise UserError(f"{checkpoint} has no EMA: its ema.decay is null")
        _lay_over(task, {key.removeprefix("module." * is_ema): value for key, value in (other or {}).items()})


@torch.no_grad()
def _lay_over(task: Task, values: dict[str, Any]) -> None:
    for name, tensor in named_tensors(task).items():
        if plain_name(name) in values:
            value = local_part(shard_like(values[plain_name(name)], tensor))
            apply_average(value.to(tensor.device), local_part(tensor))


# compat: begin
WEIGHTS = ("final", "best", "ema")


def load_run_weights(task: Task, run: Path, weights: str = "final") -> None:
    if checkpoint := _choose_checkpoint(run, read_json(run / "summary.json"), weights == "best"):
        _load_checkpoint(task, checkpoint, weights == "ema", strict=True)
    else:
        _load_file(task, run / ("ema.safetensors" if weights == "ema" else "model.safetensors"))


def save_weights(run: Path, task: Task, ema: Any) -> None:
    from ..utils import save_model
    from .finishing import export_task, save_final_weights

    save_final_weights(run, task, {}, None)
    if ema:
        save_model(ema.module.exported, run / "ema.safetensors")
    export_task(run, task, task.run_info.done)


# compat: end
