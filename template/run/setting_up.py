"""Builds a task with its data, and tries it out. Nothing here writes, so a mistake leaves no half-made run."""

from pathlib import Path
from typing import Any

from accelerate import Accelerator
from torch.nn.parameter import is_lazy

from ..config import Config
from ..config.schema import Eval
from ..data.feed import is_indexed
from ..data.loader import Endless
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


class SetUp:
    """The main process goes first, so that data is prepared once."""

    def __init__(self, config: Config, accelerator: Accelerator, folder: RunFolder) -> None:
        self.config, self.folder = config, folder
        train, seed, device = config.train, config.seed, accelerator.device
        set_seed(seed, train.deterministic, per_rank=False)
        placement = Placement(lambda: build_task(config, folder.assets), accelerator, config.distributed)
        task = placement.task
        self.placement, self.task = placement, task
        task.run_info = task.run_info._replace(dir=folder.path if folder.is_named else None)
        had_weights = placement.is_whole
        if had_weights:  # `dataset` may use them
            self._load_initial_weights()

        datasets = self._open_data()
        self.loader, total = training_loader(task, datasets.pop("train"), train, config.data, seed, device)
        self.progress = RunProgress(train.steps, train.time, total, self.loader.settings.batch_size)
        self.evaluator = build_evaluator(task, datasets, config, accelerator)
        sample = _eval_settings(task, config).max_examples if self.evaluator.has_sample else None
        metric = config.checkpoint.best_metric if datasets else None
        self.best = BestScore(metric, config.checkpoint.best_mode, train.patience, sample)
        wait_for_all()

        self.is_untried = not placement.is_whole  # a large model's first pass is its first step
        placement.place(lambda: None if self.is_untried else self.try_out())
        if not had_weights:
            self._load_initial_weights()
        reseed(derive_seed(seed, "optimizers"), device)

    def _load_initial_weights(self) -> None:
        if self.config.train.init_from and not self.folder.start:
            load_initial_weights(self.task, Path(self.config.train.init_from).expanduser())

    def _open_data(self) -> dict[str, Any]:
        folder, splits, seeds_data = self.folder, ["train", *self.config.eval.splits], True
        # compat: begin
        if folder.start:  # in release 0.1, data was drawn from the model's seed
            seeds_data = folder.source.get("seeds_data", False)
        # compat: end
        seed = self.config.seed if seeds_data else None
        datasets, draws_data, sets_attributes = self.placement.main_first(lambda: open_splits(self.task, splits, seed))
        samples = {split: sample_of(each, split) for split, each in datasets.items() if is_indexed(each)}
        self.facts = {"seeds_data": seeds_data, "draws_data": draws_data, "examples": samples}  # for task.json
        self.facts["data_sets_attributes"] = sets_attributes
        if not folder.checkpoint:
            from_main(lambda: warn_of_shared_examples(datasets))
        elif not folder.has_changed:
            warn_of_other_examples(folder.saved.get("examples", {}), samples)
        return datasets

    def try_out(self) -> None:
        needs_a_batch = any(map(is_lazy, self.task.parameters())) and not isinstance(self.loader.dataset, Endless)
        names = self.evaluator.try_out(spare=self.loader if needs_a_batch else None)
        check_model(self.task)
        _check_best_metric(self.best, names, overrides(self.task, "evaluate"), self.config)
        if self.evaluator.needs_gradients and self.placement.layout.fsdp:
            raise UserError("forward takes a gradient itself, as for a penalty, which FSDP cannot do: train without it")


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
