"""A run's trained weights: writes the final ones, and loads any of them for evaluation, a notebook or another run."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from pathlib import Path
from typing import Any, Protocol

import torch
from safetensors import SafetensorError
from torch.optim import Optimizer

from ..config.command_line import WEIGHT_KINDS
from ..config.loading import require_secrets
from ..console import note, warn
from ..data.datasets import leaves_of
from ..data.seeds import Seed, derive_seed, fork_rng, reseed
from ..distributed.fsdp import is_fsdp, local_part
from ..distributed.rendezvous import run_on_main
from ..errors import ExportError, RunError, UserError, user_frames
from ..files import sha256_of
from ..model import large_models
from ..model.exports import pretrained_part
from ..model.frozen import frozen_checksum, frozen_tensors, plain_state
from ..model.modules import get_param_count, named_tensors, plain_name
from ..model.tensor_files import read_like
from ..model.weights import load_weights, read_weights, require_no_misfits, save_model, write_weights
from ..ranks import is_main_process
from ..remote import fetch
from ..store.checkpoint import (
    BEST,
    LATEST,
    STATE,
    Checkpoint,
    is_checkpoint,
    is_intact,
    list_checkpoints,
    require_intact,
    run_of,
)
from ..store.records import Json, damaged_weights, read_json, read_run, read_task_record
from ..store.states import REFERENCE
from ..store.storage import open_run, storage_of
from ..store.upgrade import holds_whole_task, upgrade_summary
from ..task import RunInfo, Task, build_task, overrides
from .evaluation_weights import evaluation_weights
from .kept import Kept
from .optimizers import PhaseOptimizer
from .splits import open_splits

Load = Callable[[bool], object]  # loads the task's weights, strictly or not


class WeightAverage(Protocol):
    """What the library needs of the project's `WeightEMA`, beside its state."""

    def applied(self) -> AbstractContextManager[None]: ...


def save_final_weights(
    run: Path, task: Task, optimizers: Sequence[PhaseOptimizer], ema: WeightAverage | None
) -> dict[str, str]:
    """Writes model.safetensors and ema.safetensors, and returns their checksums. Collective."""
    names = ["model.safetensors"]
    with evaluation_weights(task, optimizers):
        save_model(task.exported, run / "model.safetensors")
    if ema:
        names.append("ema.safetensors")
        with ema.applied():
            save_model(task.exported, run / "ema.safetensors")
    elif is_main_process():  # of an earlier finish, before the EMA was turned off
        storage_of(run).remove(run / "ema.safetensors")
        (run / "ema.safetensors").unlink(missing_ok=True)
    return run_on_main(lambda: {name: sha256_of(run / name) for name in names})


def export_task(run: Path, task: Task, last_done: float) -> None:
    """Calls `export` on rank 0, on a task that is loaded from the final weights and so is whole."""
    if not ((overrides(task, "export") or pretrained_part(task)) and is_main_process()):
        return
    is_large = is_fsdp(task) and 4 * get_param_count(task) > large_models.SMALL_MODEL
    with large_models.without_weights() if is_large else nullcontext():  # they are then mapped from the file
        fresh = build_task(task.config, task.assets)
    set_attributes_from_data(fresh, record := read_task_record(run))
    load_reference(fresh, run, record)
    _load_final(fresh, run, "model", task.run_info, last_done)
    call_export(fresh.eval(), run)


def call_export(task: Task, folder: Path) -> None:
    reseed(derive_seed(task.config.seed, Seed.EXPORT))
    try:
        task.export(folder)
    except (OSError, SafetensorError) as error:
        if "No space left" not in str(error) and "too large" not in str(error) and "quota" not in str(error):
            raise
        raise ExportError(f"cannot write the export in {folder}, as the disk or a quota is full") from None


def save_reference(task: Task, run: Path) -> None:
    """Writes the weights of each `frozen_copy`, if there are any. Collective."""
    if tensors := frozen_tensors(task, of_copies=True):
        write_weights({plain_name(name): tensor for name, tensor in tensors.items()}, run / REFERENCE)


def load_reference(task: Task, run: Path, record: Json) -> None:
    if not (names := set(map(plain_name, frozen_tensors(task, of_copies=True)))):
        return
    if record["reference"] is None:
        raise UserError(f"{run} was trained without a reference model, which these settings ask for, as task.beta does")
    weights = read_weights(run / REFERENCE, task)
    require_no_misfits([*sorted(names - weights.keys()), *(weights.keys() & load_weights(task, weights, strict=False))])
    if record["reference"] != frozen_checksum(task, of_copies=True):
        raise UserError(f"{run / REFERENCE} is damaged")


def load_task(run: str | Path, weights: str = "final", overrides: Sequence[str] = ()) -> Task:
    """Returns the trained task, on the CPU and in eval mode. `weights` is "final", "best", "ema" or "best-ema"."""
    source = open_run(run, to_load=True)
    config, record = read_run(run_of(source), list(overrides))
    require_secrets(config)
    with fork_rng():
        task = build_task(config, record["assets"])
        set_attributes_from_data(task, record)
        load_trained(task, source, weights)
        return task.eval()


def set_attributes_from_data(task: Task, record: Json) -> None:
    """Opens the training data again, if by the run's task.json that left something on the task."""
    try:
        if record["data_sets_attributes"]:
            open_splits(task, ["train"], task.config.seed if record["seeds_data"] else None)
    except (OSError, UserError) as error:
        warn(f'the task lacks what dataset("train") sets on it. `prepare` would keep that without the data: {error}')


def load_trained(task: Task, source: Path, weights: str) -> None:
    """Loads a kind of weights from a run, or from one of its checkpoints."""
    if weights not in WEIGHT_KINDS:
        raise UserError(f"weights should be one of {', '.join(WEIGHT_KINDS)}, but is {weights!r}")
    run, is_ema = run_of(source), weights.endswith("ema")
    summary, record = read_json(run / "summary.json"), read_task_record(run)
    if weights == "best" and "_ema/" in (metric := str(summary.get("best", {}).get("metric"))):
        warn(f"the best checkpoint was chosen by {metric}, but `best` is not its average: that is `best-ema`")
    name = "ema" if is_ema else "model"
    checkpoint = open_checkpoint(source, "the run to load", weights.startswith("best"), name)
    position = upgrade_summary(checkpoint.read("progress") if checkpoint else summary, task.config.train.steps)
    info, last_done = RunInfo(position["step"], position["done"], run, is_ema), position["last_done"]
    load_reference(task, run, record)
    if checkpoint:
        _load_with_ramps(task, lambda strict: load_checkpoint(task, checkpoint, is_ema, strict), info, last_done)
        _load_kept(task, checkpoint)
    elif is_ema and not fetch(run / "ema.safetensors").exists() and task.config.ema.decay is None:
        raise UserError(f"{run} has no EMA: its ema.decay is null")
    else:
        _load_final(task, run, name, info, last_done)
    require_same_frozen(frozen_checksum(task), record, task.config.run.allow_changes)


def require_same_frozen(checksum: str | None, record: Json, is_allowed: bool) -> None:
    if record.get("frozen") not in (None, checksum):
        problem = "the frozen pretrained weights have changed: they are not those that the run was trained with"
        if not is_allowed:
            raise UserError(f"{problem}. Restore them or, if this is meant, add run.allow_changes=true")
        warn(problem)


def load_initial_weights(task: Task, source: Path) -> None:
    """For train.init_from: loads the parts that a run or a checkpoint shares with the task, and names the others."""
    own_keys = plain_state(task).keys() - {"_extra_state"}
    if checkpoint := open_checkpoint(source, "train.init_from"):
        weights = checkpoint.read("task", lazily=True) | (checkpoint.read("used", lazily=True) or {})
    else:
        weights = read_weights(source / "model.safetensors", task)
        of_model = {f"model.{key}": value for key, value in weights.items()}
        weights = of_model if len(own_keys & of_model.keys()) >= len(own_keys & weights.keys()) else weights
    weights.pop("_extra_state", None)

    def part_of(key: str) -> str:
        return key.partition(".")[0]

    ours, theirs = set(map(part_of, own_keys)), set(map(part_of, weights))
    shared = ours & theirs or ours | theirs
    misfits = load_weights(task, {key: value for key, value in weights.items() if part_of(key) in shared}, strict=False)
    try:
        require_no_misfits([key for key in misfits if part_of(key) in shared])
    except UserError as error:
        raise UserError(f"train.init_from: cannot load {source}: {error}") from None
    if not_loaded := sorted(ours - shared):
        warn(f"train.init_from did not load {', '.join(not_loaded)}, which {source} lacks, so these start afresh")
    if not_used := sorted(theirs - shared):
        note(f"train.init_from leaves out {', '.join(not_used)}, which this task does not have")


def redo_before_step(task: Task, load: Load, info: RunInfo, last_done: float) -> None:
    """Calls `before_step` as the last step did, for its ramps. Load again afterwards, to undo what else it does."""
    if overrides(task, "before_step") and info.step:
        load(False)  # it may add to the model, which only then fits
        task.run_info = info._replace(step=info.step - 1, done=last_done)
        reseed(derive_seed(task.config.seed, Seed.BEFORE_STEP, info.step - 1), task.device)
        task.before_step(last_done)
    task.run_info = info


def open_checkpoint(source: Path, key: str, best: bool = False, name: str = "model") -> Checkpoint | None:
    """Returns the checkpoint that `source` is or that stands for it, or None where its final file `name` serves."""
    if is_checkpoint(source):
        require_intact(source, key)
        return Checkpoint(source).keep_open()
    summary = read_json(source / "summary.json")
    reason = "" if best else f"{source} is not finished"
    if not best and summary.get("status", "finished") == "finished":
        if not (damaged := damaged_weights(source, summary, f"{name}.safetensors")):
            return None
        reason = f"{damaged[0]} is missing or damaged"
    if not (checkpoint := _newest_intact(source, [BEST] if best else [LATEST, BEST])):
        problem = f"{reason}, and it has no intact checkpoint" if reason else f"{source} has no intact best checkpoint"
        raise UserError(problem)
    if reason:
        warn(f"{reason}, so the weights are those of {checkpoint.folder.name}")
    return checkpoint


def _newest_intact(run: Path, kinds: list[str]) -> Checkpoint | None:
    """A live run may delete a checkpoint while it is checked. It has a newer one then, so this lists them again."""
    tried: set[Path] = set()
    while folder := next((folder for folder in list_checkpoints(run, *kinds) if folder not in tried), None):
        tried.add(folder)
        try:
            if is_intact(folder):
                return Checkpoint(folder).keep_open()
        except (OSError, SafetensorError, RuntimeError) as error:  # the last is torch's, if it cannot map the file
            if isinstance(error, RunError):
                raise
    return None


def _load_with_ramps(task: Task, load: Load, info: RunInfo, last_done: float) -> None:
    try:
        if overrides(task, "before_step") or overrides(task, "set_extra_state"):
            task.optimizers()  # these may use what it makes, such as a scheduler
        redo_before_step(task, load, info, last_done)
    except Exception as error:  # it may need the training data, which is not opened here
        where = "".join(f" at {frame.filename}:{frame.lineno}" for frame in user_frames(error)[-1:])
        warn(f"before_step failed outside training, so ramps may have their first values: {error!r}{where}")
    task.run_info = info
    load(True)


def _load_final(task: Task, run: Path, name: str, info: RunInfo, last_done: float) -> None:
    last = run / LATEST / f"step-{info.step}"
    has_extra_state = overrides(task, "set_extra_state") and is_intact(last)
    if overrides(task, "set_extra_state") and not has_extra_state:
        warn(f"{last} is missing or damaged, so the task may lack its extra state")

    def load(strict: bool) -> None:
        if has_extra_state:  # which the final files lack
            load_weights(task, Checkpoint(last).read("task", lazily=True), strict=False)
        load_final_file(task, run / f"{name}.safetensors", strict)

    _load_with_ramps(task, load, info, last_done)
    if _has_kept(last) and (has_extra_state or is_intact(last)):
        _load_kept(task, Checkpoint(last))


def _has_kept(folder: Path) -> bool:
    fetch(folder / STATE)
    with suppress(OSError, ValueError):  # it is damaged, and the final weights are not
        return any(Checkpoint(folder).manifest["state"].get("run/kept", {}).values())
    return False


def _load_kept(task: Task, checkpoint: Checkpoint) -> None:
    if _has_kept(checkpoint.folder):
        state = checkpoint.read("run/kept", lazily=True)
        kept = Kept(task, [PhaseOptimizer(_all_optimizers(task), task)] if state["tensors"] else [])
        kept.may_lack = True  # what only training makes, only training needs
        kept.load_state_dict(state)


def _all_optimizers(task: Task) -> list[Optimizer]:
    return list(dict.fromkeys(leaves_of(task.optimizers())))


def load_final_file(task: Task, file: Path, strict: bool = True) -> None:
    weights = read_weights(file, task)
    try:
        load_weights(task if holds_whole_task(weights, task) else task.exported, weights, strict)
    except UserError as error:
        raise UserError(f"cannot load {file}: {error}") from None


def load_checkpoint(task: Task, checkpoint: Checkpoint, is_ema: bool, strict: bool = True) -> None:
    load_weights(task, checkpoint.read("task", lazily=True), strict)
    if not strict:
        return
    if not is_ema:
        return _lay_over(task, checkpoint.read("used", lazily=True) or {})
    if (averages := checkpoint.read("ema", lazily=True)) is None:
        raise UserError(f"{checkpoint.folder} has no EMA: its ema.decay is null")
    _lay_over(task, {key.removeprefix("module."): value for key, value in averages.items()})


@torch.no_grad()
def _lay_over(task: Task, values: dict[str, Any]) -> None:
    for name, tensor in named_tensors(task).items():
        if plain_name(name) in values:
            weight, value = (
                local_part(tensor),
                local_part(read_like(values[plain_name(name)], tensor)).to(tensor.device),
            )
            weight.copy_(torch.where(value.isnan(), weight, value))  # the average of a constant -inf is NaN
