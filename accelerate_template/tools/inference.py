"""What eval.py, predict.py and export.py do with a trained run."""

import math
import re
import tempfile
from collections.abc import Sequence
from contextlib import closing, suppress
from pathlib import Path

import torch

from ..config.loading import require_secrets
from ..config.schema import Config, HoldOut
from ..console import note, warn
from ..data.cache import caching_lookups
from ..data.parts import own_source, split_source
from ..data.paths import files_if_any, mode_of_data
from ..data.seeds import fork_rng, set_seed
from ..distributed.accelerator import build_accelerator
from ..distributed.devices import DTYPES, dtype_named
from ..distributed.rendezvous import run_on_main
from ..errors import UserError
from ..files import atomic_write, strict_json, writing
from ..log.code import name_files
from ..log.launches import changed_files
from ..log.trackers import WandbTracker
from ..model.exports import convert_weights
from ..model.weights import save_model
from ..ranks import is_main_process, world_info_from_env
from ..redaction import hide_argument
from ..remote import fetch, url_of
from ..run.setup import build_evaluator, place_task
from ..step.evaluation import numbers_of
from ..step.splits import open_splits
from ..step.trained import call_export, load_task, load_trained, set_attributes_from_data
from ..store.changes import data_checksums
from ..store.checkpoint import is_checkpoint, run_of
from ..store.records import Json, read_json, read_run, with_remembered_size
from ..store.storage import open_run, storage_of
from ..store.upgrade import FORMAT


def evaluate_run(
    run: str | Path, weights: str = "final", split: str | None = None, overrides: Sequence[str] = ()
) -> dict[str, float]:
    """Returns the scores on a split, by default the run's first. An override of data.path gives that split's data."""
    source = open_run(run, to_load=True)
    run, path_key = run_of(source), "data.test_path" if split == "test" else "data.val_path"
    overrides = [re.sub(r"^data\.path=", f"{path_key}=", override) for override in overrides]
    config, record = read_run(run, overrides)
    config = with_remembered_size(config, run)
    require_secrets(config)
    split = split or (config.eval.splits or ["val"])[0]
    if has_new_data := any(override.startswith("data.val_path=") for override in overrides) and config.data.val_path:
        config = config.with_hold_out(HoldOut(config.seed, config.data.val_fraction))
    accelerator = build_accelerator(config.train, config.distributed)
    with fork_rng(accelerator.device), caching_lookups():
        set_seed(config.seed, config.train.deterministic, per_rank=False)
        has_changed_data = split == "val" and not has_new_data and run_on_main(lambda: _check_val_data(run, config))
        if (has_new_data or split == "test") and is_main_process():
            _note_trained_files(read_run(run)[0], config, split)

        placement = place_task(config, record["assets"], accelerator)
        task = placement.task
        placement.main_process_first(lambda: set_attributes_from_data(task, record))
        if was_whole := placement.is_whole:
            with fork_rng():
                load_trained(task, source, weights)
        # A task that draws its data may draw for all splits when the first is opened.
        splits = list(dict.fromkeys(["train", *config.eval.splits, split])) if record["draws_data"] else [split]
        seed = config.seed if record["seeds_data"] else None
        dataset = placement.main_process_first(lambda: open_splits(task, splits, seed)).datasets[split]

        def dry_run() -> None:
            if not was_whole:
                load_trained(task, source, weights)
            evaluator.dry_run()

        with closing(build_evaluator(task, {split: dataset}, accelerator)) as evaluator:
            placement.place(dry_run)
            scores = numbers_of(evaluator.score("_ema" if weights.endswith("ema") else ""))
    scores[f"{split}_count"] = evaluator.count
    if is_checkpoint(source):  # its scores are not the run's
        return scores
    summary = read_json(run / "summary.json")
    if not (
        has_changed_data or any(override.startswith(("data.", "task.", "model.", "seed")) for override in overrides)
    ):
        _warn_of_other_scores(scores, summary, weights, is_sampled=evaluator.has_sample)
    wandb = WandbTracker(config, run, "eval")
    wandb.log(scores)
    wandb.finish()
    if is_main_process():
        if changed := changed_files(run):
            note(f"these scores are by other code than the run's: {name_files(changed)} changed since")
        line = {"step": summary.get("step"), "split": split, "weights": weights}
        line |= {"overrides": list(map(hide_argument, overrides))}
        _record_evaluation(run, {"format": FORMAT, **line, "scores": scores})
        _send_evaluation(run)
    return scores


def _check_val_data(run: Path, config: Config) -> bool:
    """Tells whether the run's validation data has changed. Raises if it may now hold what was trained on."""
    before, record = read_run(run)
    then, now = data_checksums(record, config.data)
    key = "data.val_path" if config.data.val_path else "data.path"
    has_changed = bool(now[key]) and then[key] != now[key]
    is_own_split = not before.hold_out.by and (before.seed, before.data.val_fraction) != (
        config.seed,
        config.data.val_fraction,
    )
    has_moved = (has_changed and not before.hold_out.follows_rows) or is_own_split or before.data.val_path
    if has_moved and not own_source(config, "val") and not config.run.allow_changes:
        raise UserError(
            f"the data or its split is not that of {run}, so the hold-out may hold what was trained on. "
            "Give other data as data.path, to score all of it"
        )
    if has_changed:
        note(f"the content of {key} has changed since training, so these are not the run's own scores")
    return has_changed


def _note_trained_files(before: Config, config: Config, split: str) -> None:
    with suppress(UserError):  # the training data may be gone
        trained = {file.resolve() for file in files_if_any(split_source(before, "train"))}
        if shared := [file for file in files_if_any(own_source(config, split)) if file.resolve() in trained]:
            note(f"the run was trained on {shared[0]}, so these scores are not of new data")


def _warn_of_other_scores(scores: dict[str, float], summary: Json, weights: str, is_sampled: bool) -> None:
    if weights.startswith("best"):
        best = summary.get("best") or {}
        logged = {} if is_sampled else {best.get("metric"): best.get("value")}
    else:
        logged = summary.get("metrics", {}) if summary.get("status") == "finished" else {}
    for key, value in scores.items():
        if (own := logged.get(key)) is not None and not math.isclose(value, own, rel_tol=2e-3, abs_tol=1e-5):
            return warn(
                f"{key} is {value:.4g}, but the run itself found {own:.4g}. Has the code changed since? "
                "Another precision or device can do that too, and so can noise that depends on the processes"
            )


def _record_evaluation(run: Path, line: Json) -> None:
    """Appends a line for report.py. Its step tells whether the run has been trained further since."""
    if url_of(run):  # another evaluation may have added its line meanwhile
        (run / "evaluations.jsonl").unlink(missing_ok=True)
    try:
        with fetch(run / "evaluations.jsonl").open("a") as file:
            file.write(strict_json(line) + "\n")
    except OSError as error:
        warn(f"report.py will not show these scores, as {error.filename} cannot be written: {error.strerror}")


def _send_evaluation(run: Path) -> None:
    try:
        storage_of(run).send()
    except UserError as error:  # the bucket may be someone else's
        warn(f"report.py will not show these scores: {error}")


def predict_run(
    run: str | Path, source: str, output: Path, weights: str = "final", overrides: Sequence[str] = ()
) -> None:
    """Has the trained task write its predictions for a file, folder or glob into a new file."""
    _require_room(output, output.exists())
    with caching_lookups():
        task = load_task(run, weights, overrides)
        accelerator = build_accelerator(task.config.train, task.config.distributed)
        task.run_link.device_type, task.run_link.half = accelerator.device.type, DTYPES.get(accelerator.mixed_precision)
        with (
            fork_rng(accelerator.device),
            torch.no_grad(),
            writing("--output", output),
            atomic_write(output, True) as partial,
        ):
            partial.touch()  # so that a folder that takes no file shows before the work
            partial.unlink()
            set_seed(task.config.seed, task.config.train.deterministic, per_rank=False)
            task.to(accelerator.device).predict(source, partial)
            partial.chmod(partial.stat().st_mode & mode_of_data(source))  # as it quotes its input


def export_run(
    run: str | Path, output: Path, weights: str = "final", dtype: str | None = None, overrides: Sequence[str] = ()
) -> None:
    """Writes model.safetensors and the task's export into a folder that is new or empty."""
    _require_room(output, output.exists() and (output.is_file() or any(output.iterdir())))
    output = output.resolve() if output.is_symlink() else output
    chosen = dtype_named(dtype, "--dtype") if dtype else None
    task = load_task(run, weights, overrides)
    with (
        fork_rng(),
        writing("--output", output),
        tempfile.TemporaryDirectory("", ".partial-", output.parent) as scratch,
    ):
        (folder := Path(scratch, "export")).mkdir()
        if chosen:
            convert_weights(task, chosen)
        save_model(task.exported, folder / "model.safetensors")
        call_export(task, folder)
        folder.rename(output)  # which replaces nothing but an empty folder


def _require_room(output: Path, is_taken: bool) -> None:
    if is_taken:
        raise UserError(f"{output} exists: remove it, or choose another --output")
    if not output.parent.is_dir():
        raise UserError(f"--output: there is no folder {output.parent}")
    if world_info_from_env()[2] > 1:
        raise UserError("this command runs in one process")
