"""What eval.py and predict.py do with a trained run."""

from collections.abc import Sequence
from pathlib import Path

import torch

from ..data.files import looking_once
from ..data.fingerprints import fingerprints_of
from ..task import build_task
from ..training.layout import build_accelerator
from ..training.loaders import open_splits
from ..training.placing import Placement
from ..utils import UserError, set_seed, warn, world_info_from_env
from ..utils.files import replacing
from ..utils.rendezvous import from_main
from ..utils.seeds import keeping_generators
from .changes import warn_of_a_new_split
from .files import read_run
from .scoring import numbers_of
from .setting_up import build_evaluator
from .trackers import WandbLog
from .weights import load_task, load_trained


def evaluate_run(
    run: str | Path, weights: str = "final", split: str | None = None, overrides: Sequence[str] = ()
) -> dict[str, float]:
    """The scores on a split, by default the run's first. Among the overrides, data.path gives that split's data."""
    run, key = Path(run).expanduser(), "data.test_path" if split == "test" else "data.val_path"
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
            if from_main(lambda: fingerprints_of(config.data))[source] not in (saved["data"][source], ""):
                warn(f"the content of {source} has changed since training, so these are not the same examples")

        placement = Placement(lambda: build_task(config, saved["assets"]), accelerator, config.distributed)
        task, was_whole = placement.task, placement.is_whole
        if was_whole:
            with keeping_generators():
                load_trained(task, run, weights)
        # A task that draws its data may draw for all splits when the first is opened.
        splits = list(dict.fromkeys(["train", *config.eval.splits] * saved.get("draws_data", False) + [split]))
        seed = config.seed if saved.get("seeds_data") else None
        dataset = placement.main_first(lambda: open_splits(task, splits, seed))[0][split]
        evaluator = build_evaluator(task, {split: dataset}, config, accelerator)

        def try_out() -> None:
            if not was_whole:
                load_trained(task, run, weights)
            evaluator.try_out()

        placement.place(try_out)
        scores = numbers_of(evaluator("_ema" if weights.endswith("ema") else ""))
    scores[f"{split}_count"] = evaluator.count
    wandb = WandbLog(config, run, "eval")
    wandb.log(scores)
    wandb.finish(patience=60)
    return scores


def predict_run(
    run: str | Path, source: str, output: Path, weights: str = "final", overrides: Sequence[str] = ()
) -> None:
    if output.exists():
        raise UserError(f"{output} exists: remove it, or choose another --output")
    if not output.parent.is_dir():
        raise UserError(f"--output: there is no folder {output.parent}")
    if world_info_from_env()[2] > 1:
        raise UserError("predict.py runs in one process")
    with looking_once():
        task = load_task(run, weights, overrides)
        device = build_accelerator(task.config.train, task.config.distributed).device
        with keeping_generators(device), torch.no_grad(), replacing(output) as partial:
            set_seed(task.config.seed, task.config.train.deterministic, per_rank=False)
            task.to(device).predict(source, partial)
