"""Builds a task with its data, and tries it out. Nothing here writes, so a mistake leaves no half-made run."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from accelerate import Accelerator
from torch.nn.parameter import is_lazy

from ..config import Config
from ..config.schema import Eval
from ..data.feed import is_indexed
from ..data.loader import Endless, Loader
from ..task import Task, build_task, overrides
from ..training.advice import check_model, sample_of, warn_of_other_examples, warn_of_shared_examples
from ..training.best import BestScore, known_direction
from ..training.budget import RunProgress
from ..training.evaluator import Evaluator
from ..training.loaders import evaluation_loaders, open_splits, training_loader
from ..training.placing import Placement
from ..utils import UserError, set_seed, warn
from ..utils.rendezvous import from_main, wait_for_all
from ..utils.seeds import derive_seed, reseed
from .folder import RunFolder
from .weights import load_initial_weights


class Parts(NamedTuple):
    task: Task
    loader: Loader
    evaluator: Evaluator
    progress: RunProgress
    best: BestScore
    draws_data: bool
    samples: dict[str, Any]  # of each split, to know it again
    try_out_later: Callable[[], None] | None  # a large model's first pass is its first step


def set_up_task(config: Config, accelerator: Accelerator, folder: RunFolder, seeds_data: bool) -> Parts:
    """The main process goes first, so that data is prepared once."""
    train, seed = config.train, config.seed
    set_seed(seed, train.deterministic, per_rank=False)
    placement = Placement(lambda: build_task(config, folder.assets), accelerator, config.distributed)
    task = placement.task
    task.run_info = task.run_info._replace(dir=folder.path if folder.is_named else None)
    source = None if folder.checkpoint or folder.branch or not train.init_from else Path(train.init_from).expanduser()
    if source and placement.is_whole:  # `dataset` may use the weights
        load_initial_weights(task, source)
    loads_later = source and not placement.is_whole
    splits = ["train", *config.eval.splits]
    datasets, draws_data = placement.main_first(lambda: open_splits(task, splits, seed if seeds_data else None))
    samples = {split: sample_of(each, split) for split, each in datasets.items() if is_indexed(each)}
    if folder.checkpoint and not folder.has_changed:
        warn_of_other_examples(folder.saved.get("examples", {}), samples)
    if not folder.checkpoint:
        from_main(lambda: warn_of_shared_examples(datasets))
    loader, total = training_loader(task, datasets.pop("train"), train, config.data, seed, accelerator.device)
    evaluator = build_evaluator(task, datasets, config, accelerator)
    wait_for_all()
    sample = _eval_settings(task, config).max_examples if evaluator.has_sample else None
    best = BestScore(
        config.checkpoint.best_metric if datasets else None, config.checkpoint.best_mode, train.patience, sample
    )

    def try_out() -> None:
        needs_a_batch = any(map(is_lazy, task.parameters())) and not isinstance(loader.dataset, Endless)
        names = evaluator.try_out(spare=loader if needs_a_batch else None)
        check_model(task)
        _check_best_metric(best, names, overrides(task, "evaluate"), config)
        if evaluator.needs_gradients and placement.layout.fsdp:
            raise UserError("forward takes a gradient itself, as for a penalty, which FSDP cannot do: train without it")

    placement.place(try_out if placement.is_whole else lambda: None)
    if source and loads_later:
        load_initial_weights(task, source)
    reseed(derive_seed(seed, "optimizers"), accelerator.device)
    progress = RunProgress(train.steps, train.time, total, loader.settings.batch_size)
    return Parts(task, loader, evaluator, progress, best, draws_data, samples, None if placement.is_whole else try_out)


def build_evaluator(task: Task, datasets: dict[str, Any], config: Config, accelerator: Accelerator) -> Evaluator:
    settings = _eval_settings(task, config)
    loaders = {
        split: evaluation_loaders(task, dataset, split, settings, config.train, config.data, config.seed)
        for split, dataset in datasets.items()
    }
    return Evaluator(task, loaders, accelerator, config.seed)


def _eval_settings(task: Task, config: Config) -> Eval:
    defaults = {key: value for key, value in task.eval_defaults.items() if getattr(config.eval, key) is None}
    if config.train.micro_batch_size:  # then memory is short
        defaults.pop("batch_size", None)
    return config.eval.model_copy(update=defaults)


def _check_best_metric(best: BestScore, names: list[str], may_be_others: bool, config: Config) -> None:
    if not best.metric:
        return
    if may_be_others:  # `evaluate` may give it, which shows only when that has run
        names = [*names, best.metric.partition("/")[2]]
    suffixes = [""] if config.ema.decay is None else ["", "_ema"]
    best.require_among(
        [f"{split}{suffix}/{name}" for split in config.eval.splits for suffix in suffixes for name in names]
    )
    if config.checkpoint.best_mode == "auto" and known_direction(best.metric) is None:
        warn(
            f"the name {best.metric} does not say which way is better, so the {'highest' if best.higher else 'lowest'} "
            "value counts as best. Set checkpoint.best_mode to min or max."
        )
