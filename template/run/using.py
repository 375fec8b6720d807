"""What eval.py, predict.py and export.py do with a trained run."""

import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import torch

from ..data.files import looking_once
from ..data.fingerprints import fingerprints_of, has_changed
from ..data.workers import end_workers
from ..task import build_task
from ..training.layout import build_accelerator
from ..training.loaders import open_splits
from ..training.placing import Placement
from ..utils import UserError, is_main_process, save_model, set_seed, warn, world_info_from_env
from ..utils.devices import dtype_named
from ..utils.files import replacing
from ..utils.rendezvous import from_main
from ..utils.seeds import derive_seed, keeping_generators, reseed
from .changes import warn_of_a_new_split
from .checkpoints import is_checkpoint, run_of
from .files import read_run, record_evaluation
from .scoring import numbers_of
from .setting_up import build_evaluator
from .trackers import WandbLog
from .weights import load_task, load_trained, set_attributes_from_data


def evaluate_run(
    run: str | Path, weights: str = "final", split: str | None = None, overrides: Sequence[str] = ()
) -> dict[str, float]:
    """The scores on a split, by default the run's first. Among the overrides, data.path gives that split's data."""
    run, key = run_of(path := Path(run).expanduser()), "data.test_path" if split == "test" else "data.val_path"
    overrides = [each.replace("data.path=", f"{key}=", each.startswith("data.path=")) for each in overrides]
    config, saved = read_run(run, overrides)
    split = split or (config.eval.splits or ["val"])[0]
    accelerator = build_accelerator(config.train, config.distributed)
    with keeping_generators(accelerator.device), looking_once():
        set_seed(config.seed, config.train.deterministic, per_rank=False)
        if overrides:
            warn_of_a_new_split(read_run(run)[0], config)
        if split == "val" and not any(each.startswith("data.val_path=") for each in overrides):
            source = "data.val_path" if config.data.val_path else "data.path"
            now = from_main(lambda: fingerprints_of(config.data))
            if now[source] and has_changed(source, saved["data"], now):
                warn(f"the content of {source} has changed since training, so these are not the same examples")

        placement = Placement(lambda: build_task(config, saved["assets"]), accelerator, config.distributed)
        task = placement.task
        placement.main_first(lambda: set_attributes_from_data(task, saved))
        if was_whole := placement.is_whole:
            with keeping_generators():
                load_trained(task, path, weights)
        # A task that draws its data may draw for all splits when the first is opened.
        splits = list(dict.fromkeys(["train", *config.eval.splits] * saved.get("draws_data", False) + [split]))
        seed = config.seed if saved.get("seeds_data") else None
        dataset = placement.main_first(lambda: open_splits(task, splits, seed)).datasets[split]
        evaluator = build_evaluator(task, {split: dataset}, config, accelerator)

        def try_out() -> None:
            if not was_whole:
                load_trained(task, path, weights)
            evaluator.try_out()

        placement.place(try_out)
        scores = numbers_of(evaluator("_ema" if weights.endswith("ema") else ""))
        end_workers()
    scores[f"{split}_count"] = evaluator.count
    if is_checkpoint(path):  # its scores are not the run's
        return scores
    if is_main_process():
        record_evaluation(run, {"split": split, "weights": weights, "overrides": overrides, "scores": scores})
    wandb = WandbLog(config, run, "eval")
    wandb.log(scores)
    wandb.finish()
    return scores


def predict_run(
    run: str | Path, source: str, output: Path, weights: str = "final", overrides: Sequence[str] = ()
) -> None:
    _require_room(output, output.exists())
    with looking_once():
        task = load_task(run, weights, overrides)
        device = build_accelerator(task.config.train, task.config.distributed).device
        with keeping_generators(device), torch.no_grad(), _writing(output), replacing(output, True) as partial:
            partial.touch()  # so that a folder that takes no file shows before the work
            partial.unlink()
            set_seed(task.config.seed, task.config.train.deterministic, per_rank=False)
            task.to(device).predict(source, partial)


def export_run(
    run: str | Path, output: Path, weights: str = "final", dtype: str | None = None, overrides: Sequence[str] = ()
) -> None:
    """Writes model.safetensors and the task's export into a folder that is new or empty."""
    _require_room(output, output.exists() and (output.is_file() or any(output.iterdir())))
    chosen = dtype_named(dtype, "--dtype") if dtype else None
    task = load_task(run, weights, overrides)
    with keeping_generators(), _writing(output), tempfile.TemporaryDirectory("", ".partial-", output.parent) as scratch:
        (folder := Path(scratch, "export")).mkdir()
        for tensor in task.state_dict(keep_vars=True).values():
            if chosen and torch.is_tensor(tensor) and tensor.is_floating_point():
                tensor.data = tensor.data.to(chosen)
        save_model(task.exported, folder / "model.safetensors")
        reseed(derive_seed(task.config.seed, "export"))
        task.export(folder)
        folder.rename(output)  # which replaces nothing but an empty folder


def _require_room(output: Path, is_taken: bool) -> None:
    if is_taken:
        raise UserError(f"{output} exists: remove it, or choose another --output")
    if not output.parent.is_dir():
        raise UserError(f"--output: there is no folder {output.parent}")
    if world_info_from_env()[2] > 1:
        raise UserError("this command runs in one process")


@contextmanager
def _writing(output: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if ".partial-" not in str(error.filename) and str(error.filename) != str(output):
            raise  # the task's own
        raise UserError(f"--output: cannot write {output}: {error.strerror}") from None
