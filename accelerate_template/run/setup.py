"""Builds a task with its data, and gives it a dry run. Nothing here writes, so a mistake leaves no half-made run."""

from dataclasses import asdict
from typing import TYPE_CHECKING, Any

from torch.nn.parameter import is_lazy

from ..config.schema import Config, Eval
from ..console import warn
from ..data.datasets import RolloutFeed
from ..data.samples import is_streamed, look_at_shards, other_examples, samples_of
from ..data.seeds import Seed, derive_seed, reseed, set_seed
from ..distributed.devices import DTYPES
from ..distributed.rendezvous import barrier, run_on_main
from ..errors import UserError
from ..files import digest
from ..model.frozen import frozen_checksum, frozen_tensors, refresh_frozen_copies
from ..model.large_models import Placement
from ..step.best import BestScore
from ..step.evaluation import Evaluator
from ..step.progress import Progress
from ..step.splits import evaluation_loaders, open_splits, training_loader
from ..step.trained import load_initial_weights, load_reference, require_same_frozen
from ..store.changes import data_checksums, refusal_of_changes
from ..store.checkpoint import run_of
from ..store.folder import RunFolder
from ..store.records import Json
from ..task import RunInfo, Task, build_task, overrides
from . import checks

if TYPE_CHECKING:
    from accelerate import Accelerator


class Setup:
    """The task on its devices, with its loaders. Rank 0 goes first, so that data is prepared once. Collective."""

    def __init__(self, config: Config, accelerator: "Accelerator", folder: RunFolder) -> None:
        self.config, self.accelerator, self.folder = config, accelerator, folder
        train, device = config.train, accelerator.device
        set_seed(config.seed, train.deterministic, per_rank=False)
        self.optim = checks.WatchedSection(config.optim)
        self.placement = place_task(config.model_copy(update={"optim": self.optim}), folder.assets, accelerator)
        self.task = task = self.placement.task
        task.run_info = task.run_info._replace(dir=folder.path if folder.is_named and not config.run.replay else None)
        self.has_new_reference = False  # a frozen copy that the run did not have so far
        had_weights = self.placement.is_whole
        if had_weights:  # `dataset` may use them
            self._load_first_weights()

        self.facts: Json = {}  # for task.json
        datasets = self._open_data()
        self.loader, examples = training_loader(task, datasets.pop("train"), train, config.data, config.seed, device)
        self.loader.settings = self.loader.settings._replace(fails_together=self.placement.layout.fsdp)
        self.rollouts = self.loader.dataset if isinstance(self.loader.dataset, RolloutFeed) else None
        self.progress = Progress(train.steps, train.time, examples, self.loader.settings.batch_size, self.rollouts)
        self.evaluator = build_evaluator(task, datasets, accelerator)
        self.best = self._build_best_score()
        barrier()

        self.needs_dry_run = not self.placement.fits_one_device  # a large model's first pass is its first step
        self.placement.place(lambda: None if self.needs_dry_run else self.dry_run())
        if not had_weights:
            self._load_first_weights()
        elif not folder.start:
            refresh_frozen_copies(task)  # lazy modules have their weights only now
        self.frozen = frozen_checksum(task)
        require_same_frozen(self.frozen, folder.source, config.run.allow_changes or not folder.start)
        self.facts |= {"frozen": self.frozen, "reference": frozen_checksum(task, of_copies=True)}
        reseed(derive_seed(config.seed, Seed.OPTIMIZERS), device)

    @property
    def is_finished(self) -> bool:
        return self.progress.done == 1 or self.best.out_of_patience or self.task.run_link.wants_to_end

    def turn_schedule_off(self) -> None:
        """From here on the run's config says so, and so its later launches do the same."""
        for owner in (self, self.task, self.folder):
            schedule = owner.config.schedule.model_copy(update={"kind": "none"})
            owner.config = owner.config.model_copy(update={"schedule": schedule})

    def tell_task(self) -> None:
        """Brings the task's `run_info` up to date."""
        task, progress = self.task, self.progress
        info = RunInfo(progress.step, progress.done, task.run_info.dir, False, task.run_link.last_metrics)
        vars(task)["run_info"] = info  # a module's `setattr` is slow

    def require_unchanged_frozen(self) -> None:
        if frozen_checksum(self.task) != self.frozen:
            raise UserError(
                "a weight or a batch statistic under freeze_pretrained has changed, and checkpoints would lack it. "
                "For a part that will change, use requires_grad_(False) instead"
            )

    def dry_run(self) -> None:
        """Evaluates one micro-batch, and checks what that shows."""
        config, best = self.config, self.best
        needs_a_batch = any(map(is_lazy, self.task.parameters())) and not self.loader.calls_task
        names = self.evaluator.dry_run(spare=self.loader if needs_a_batch else None)
        checks.check_model(self.task)
        if best.metric and overrides(self.task, "evaluate"):  # which may give it, and has not run yet
            names.append(best.metric.partition("/")[2])
        suffixes = [""] if config.ema.decay is None else ["", "_ema"]
        prefixes = [split + suffix for split in config.eval.splits for suffix in suffixes]
        checks.check_best_metric(best, config.checkpoint.best_mode, prefixes, names)
        if self.evaluator.needs_gradients and self.placement.layout.fsdp:
            raise UserError("forward takes a gradient itself, as for a penalty, which FSDP cannot do: train without it")

    def _load_first_weights(self) -> None:
        if self.folder.start:  # the checkpoint has the others
            run, record = run_of(self.folder.start), self.folder.source
            self.has_new_reference = record["reference"] is None and bool(frozen_tensors(self.task, of_copies=True))
            return None if self.has_new_reference else load_reference(self.task, run, record)
        if self.folder.init_from:
            load_initial_weights(self.task, self.folder.init_from)
        refresh_frozen_copies(self.task)

    def _open_data(self) -> dict[str, Any]:
        folder, names = self.folder, ["train", *self.config.eval.splits]
        seeds_data = folder.source["seeds_data"] if folder.start else True
        seed = self.config.seed if seeds_data else None
        splits = self.placement.main_process_first(lambda: open_splits(self.task, names, seed))
        if self.config.hold_out.obstacle:  # which `split_mask` would have raised
            warn("the weights were trained on rows of data.path, so the task's own hold-out may hold some of them")
            self.config.hold_out.obstacle = ""
        look_at_shards(splits.datasets)
        folder.take_data_checksums([split for split, dataset in splits.datasets.items() if is_streamed(dataset)])
        samples = samples_of(splits.datasets)
        self.facts |= {"seeds_data": seeds_data, "draws_data": splits.is_drawn, "examples": samples}
        self.facts |= {"data_sets_attributes": splits.sets_attributes, "hold_out": asdict(self.config.hold_out)}
        if not folder.checkpoint:
            run_on_main(lambda: checks.warn_of_shared_examples(splits.datasets))
        elif not folder.has_changed:
            changes = run_on_main(lambda: other_examples(folder.saved["examples"], samples, folder.has_moved_data))
            if changes and not self.config.run.allow_changes:
                raise refusal_of_changes(folder.path, changes)
        return splits.datasets

    def _build_best_score(self) -> BestScore:
        config, folder = self.config, self.folder
        metric = config.checkpoint.best_metric if config.eval.splits else None
        split = (metric or "").partition("/")[0].removesuffix("_ema")
        path_key = "data.val_path" if config.data.val_path else "data.path"
        examples = _identity(self.facts["examples"].get(split))
        data = digest([folder.data[path_key] if split == "val" else None, examples])
        sample = _eval_settings(self.task).max_examples if self.evaluator.has_sample else None
        best = BestScore(metric, config.checkpoint.best_mode, config.train.patience, sample, data)
        if folder.start:  # for a checkpoint that does not name its data, task.json tells
            files = run_on_main(lambda: data_checksums(folder.source, config.data)[0][path_key])
            best.earlier_data = digest(
                [files if split == "val" else None, _identity(folder.source["examples"].get(split, examples))]
            )
        return best


def _identity(sample: Json | None) -> Json | None:
    return sample and {"length": sample["length"], "checksum": sample["checksum"]}


def place_task(config: Config, assets: Json | None, accelerator: "Accelerator") -> Placement[Task]:
    placement = Placement(lambda: build_task(config, assets), accelerator, config.distributed)
    link = placement.task.run_link
    link.device_type, link.half = accelerator.device.type, DTYPES.get(accelerator.mixed_precision)
    return placement


def build_evaluator(task: Task, datasets: dict[str, Any], accelerator: "Accelerator") -> Evaluator:
    config, settings = task.config, _eval_settings(task)
    loaders = {
        split: evaluation_loaders(task, dataset, split, settings, config.train, config.data, config.seed)
        for split, dataset in datasets.items()
    }
    evaluator = Evaluator(task, loaders, accelerator, config.seed)
    evaluator.own_batch_size = settings.batch_size
    return evaluator


def _eval_settings(task: Task) -> Eval:
    settings = task.config.eval
    defaults = {key: value for key, value in task.eval_defaults.items() if getattr(settings, key) is None}
    if task.config.train.micro_batch_size:  # then memory is short
        defaults.pop("batch_size", None)
    return settings.model_copy(update=defaults)
