"""Opens a task's splits, and builds their loaders."""

import math
import multiprocessing
import sys
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch

from ..config.schema import Data, Eval, Train
from ..console import note
from ..data.datasets import Endless, Feed, RolloutFeed, Rollouts, is_iterable_only
from ..data.loader import Collate, Loader, LoaderSettings
from ..data.seeds import Seed, derive_seed, has_drawn_since, reseed
from ..errors import UserError
from ..model.modules import is_batch_norm
from ..task import Task, overrides


class Splits(NamedTuple):
    datasets: dict[str, Any]
    is_drawn: bool  # the task drew random numbers for one of them
    sets_attributes: bool  # opening "train" left something on the task, such as a mean


def open_splits(task: Task, splits: list[str], seed: int | None) -> Splits:
    """Calls `dataset` for each split. With a seed, the data is the same in every launch, even if the task draws it."""
    datasets, is_drawn, sets_attributes = {}, False, False
    for split in splits:
        if seed is not None:
            reseed(derive_seed(seed, Seed.DATASET, split))
        before = _attributes(task)
        datasets[split] = dataset = task.dataset(split)
        if isinstance(dataset, torch.utils.data.DataLoader):
            problem = f'dataset("{split}") returns a DataLoader, but the loop makes the batches'
            raise UserError(f"{problem}: return its dataset")
        is_drawn |= seed is not None and has_drawn_since(derive_seed(seed, Seed.DATASET, split))
        new_values = [value for name, value in _attributes(task).items() if value is not before.get(name)]
        sets_attributes |= split == "train" and any(value is not dataset for value in new_values)
    return Splits(datasets, is_drawn, sets_attributes)


def _attributes(task: Task) -> dict[str, object]:
    """Leaves out cached properties, which come back by themselves."""
    found = vars(task) | dict(task.named_buffers(recurse=False)) | dict(task.named_children())
    return {name: item for name, item in found.items() if not isinstance(getattr(type(task), name, 0), cached_property)}


def training_loader(
    task: Task, dataset: Any, train: Train, data: Data, seed: int, device: torch.device
) -> tuple[Loader, int | None]:
    """Returns the loader, and the number of examples that train.epochs asks for."""
    settings = LoaderSettings(seed, "train", train.batch_size, train.micro_batch_size, data.workers)
    settings = settings._replace(spawns=_spawns_workers(data))
    if isinstance(dataset, Rollouts):
        dataset = RolloutFeed(dataset, train.rollouts, seed, device, task.run_link.autocast)
    elif train.rollouts:
        raise UserError(
            f'train.rollouts needs Rollouts from dataset("train"), which {type(task).__name__} does not give'
        )
    elif is_iterable_only(dataset):
        dataset = Feed(dataset, lambda: task.dataset("train"), seed, device)
    if isinstance(dataset, Feed | RolloutFeed):
        if data.workers:
            note("data.workers has no effect on the task's own iterable, as workers would fork its state")
        settings = settings._replace(workers=0)
    if isinstance(dataset, Endless):
        if train.epochs:
            raise UserError("the training data has no known length: use train.steps or train.time, not train.epochs")
        return Loader(dataset, settings, own_collate(task), np.arange), None
    if data.streaming:
        raise UserError(f"{type(task).__name__} does not stream: leave out data.streaming")

    _require_examples(dataset, "train")
    settings = settings._replace(has_own_order=overrides(task, "epoch_order"))
    loader = Loader(dataset, settings, own_collate(task), lambda epoch: epoch_order(task, len(dataset), seed, epoch))
    length = loader.order.length
    if not train.epochs:
        return loader, None
    batch_size, total = min(train.batch_size, length), math.ceil(train.epochs * length)
    if batch_size < train.batch_size:
        note(f"train.batch_size is more than an epoch, so each step takes all {length:,} examples")
    last_size = total % batch_size
    filling = batch_size - last_size if last_size and _is_too_small(task, loader, last_size) else 0
    loader.settings = settings._replace(batch_size=batch_size, total=total + filling)
    return loader, total


def _is_too_small(task: Task, loader: Loader, size: int) -> bool:
    """BatchNorm cannot train on a micro-batch of one example, so such a last batch is filled from the next epoch."""
    has_single = any(len(rows) == 1 for share in loader.all_shares(size) for rows in share)
    return has_single and any(is_batch_norm(module) and module.training for module in task.modules())


def epoch_order(task: Task, length: int, seed: int, epoch: int) -> np.ndarray:
    reseed(derive_seed(seed, Seed.EPOCH, epoch))
    if (own := task.epoch_order(epoch)) is None:
        return np.random.permutation(length)  # which, unlike numpy's newer generators, is the same in every version
    if isinstance(own, torch.Tensor):
        own = own.cpu().numpy()
    order = own if isinstance(own, np.ndarray) else np.asarray(list(own))
    if order.ndim != 1 or order.dtype.kind not in "iu" or not len(order) or order.min() < 0 or order.max() >= length:
        raise UserError(f"{type(task).__name__}.epoch_order must give whole numbers from 0 to {length - 1}")
    return order


def evaluation_loaders(
    task: Task, dataset: Any, split: str, settings: Eval, train: Train, data: Data, seed: int
) -> list[Loader]:
    """Returns one for the whole split, and then one for a fixed sample if eval.max_examples is less."""
    if dataset is None and overrides(task, "evaluate"):
        return []
    _require_examples(dataset, split)
    orders = [np.arange(len(dataset))]
    if settings.max_examples and settings.max_examples < len(dataset):
        shuffled = np.random.RandomState(derive_seed(seed, Seed.EVAL_SAMPLE, split)).permutation(len(dataset))
        orders.append(np.sort(shuffled[: settings.max_examples]))
    batch_size = settings.batch_size or train.batch_size
    micro_batch_size = None if settings.batch_size else train.micro_batch_size
    common = LoaderSettings(seed, split, batch_size, micro_batch_size, data.workers, spawns=_spawns_workers(data))

    def loader(order: np.ndarray) -> Loader:
        return Loader(dataset, common._replace(total=len(order)), own_collate(task), lambda epoch: order)

    return [loader(order) for order in orders]


def own_collate(task: Task) -> Collate | None:
    return task.collate if overrides(task, "collate") else None


def _spawns_workers(data: Data) -> bool:
    if data.worker_start == "auto":
        return sys.platform != "linux" or multiprocessing.get_start_method(allow_none=True) == "spawn"
    return data.worker_start == "spawn"


def _require_examples(dataset: Any, split: str) -> None:
    if not (hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__")):
        raise UserError(f'dataset("{split}") must have a length and an index, but is a {type(dataset).__name__}')
    if len(dataset) == 0:
        raise UserError(f"the {split} data is empty" + (". Give more rows, or data.val_path" if split == "val" else ""))
