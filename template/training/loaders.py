"""The loaders of a task's splits."""

import math
import multiprocessing
import sys
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn

from ..config.schema import Data, Eval, Train
from ..data.feed import Feed, is_iterable_only
from ..data.loader import Endless, Loader, Loading
from ..task import Task, overrides
from ..utils import UserError, get_world_size
from ..utils.console import note
from ..utils.seeds import derive_seed, has_drawn_since, reseed


class Splits(NamedTuple):
    datasets: dict[str, Any]
    is_drawn: bool  # the task drew random numbers for one of them
    sets_attributes: bool  # opening "train" left something on the task, such as a mean


def open_splits(task: Task, splits: list[str], seed: int | None) -> Splits:
    """The same data in every launch, even if the task draws it."""
    datasets, is_drawn, sets_attributes = {}, False, False
    for split in splits:
        if seed is not None:
            reseed(derive_seed(seed, "dataset", split))
        before = _attributes(task)
        datasets[split] = task.dataset(split)
        is_drawn |= seed is not None and has_drawn_since(derive_seed(seed, "dataset", split))
        new = [value for name, value in _attributes(task).items() if value is not before.get(name)]
        sets_attributes |= split == "train" and any(value is not datasets[split] for value in new)
        if isinstance(datasets[split], torch.utils.data.DataLoader):
            raise UserError(
                f'dataset("{split}") returns a DataLoader, but the loop makes the batches: return its dataset'
            )
    return Splits(datasets, is_drawn, sets_attributes)


def _attributes(task: Task) -> dict[str, Any]:
    """Without cached properties, which come back by themselves."""
    found = vars(task) | dict(task.named_buffers(recurse=False)) | dict(task.named_children())
    return {name: each for name, each in found.items() if not isinstance(getattr(type(task), name, 0), cached_property)}


def training_loader(
    task: Task, dataset: Any, train: Train, data: Data, seed: int, device: torch.device
) -> tuple[Loader, int | None]:
    """Also returns the examples that train.epochs asks for."""
    settings = Loading(seed, "train", train.batch_size, train.micro_batch_size, data.workers, spawns=_spawns(data))
    if is_iterable_only(dataset):
        dataset = Feed(dataset, lambda: task.dataset("train"), seed, device)
        if data.workers:
            note("data.workers has no effect on the task's own iterable, as workers would fork its state")
        settings = settings._replace(workers=0)
    if isinstance(dataset, Endless):
        if train.epochs:
            raise UserError("the training data has no known length: use train.steps or train.time, not train.epochs")
        return Loader(dataset, settings, _collate(task), np.arange), None
    if data.streaming:
        raise UserError(f"{type(task).__name__} does not stream: leave out data.streaming")

    _check(dataset, "train")
    settings = settings._replace(has_own_order=overrides(task, "epoch_order"))
    loader = Loader(dataset, settings, _collate(task), lambda epoch: epoch_order(task, len(dataset), seed, epoch))
    length = loader.order.length
    if not train.epochs:
        return loader, None
    size, total = min(train.batch_size, length), math.ceil(train.epochs * length)
    if size < train.batch_size:
        note(f"train.batch_size is more than an epoch, so each step takes all {length:,} examples")
    rest = total % size
    is_too_small = 0 < rest < 2 * get_world_size() * len(loader.shares(rest or 1)) and _uses_batch_statistics(task)
    loader.settings = settings._replace(batch_size=size, total=total + (size - rest) * is_too_small)
    return loader, total


def _uses_batch_statistics(task: Task) -> bool:
    """Such a model cannot train on a micro-batch of one, so its last batch is filled from the next epoch."""
    return any(isinstance(module, nn.modules.batchnorm._BatchNorm) and module.training for module in task.modules())


def epoch_order(task: Task, length: int, seed: int, epoch: int) -> np.ndarray:
    reseed(derive_seed(seed, "epoch", epoch))
    if (own := task.epoch_order(epoch)) is None:
        return np.random.permutation(length)  # which, unlike numpy's newer generators, is the same in every version
    order = np.asarray(own.cpu() if torch.is_tensor(own) else own if isinstance(own, np.ndarray) else list(own))
    if order.ndim != 1 or order.dtype.kind not in "iu" or not len(order) or order.min() < 0 or order.max() >= length:
        raise UserError(f"{type(task).__name__}.epoch_order must give whole numbers from 0 to {length - 1}")
    return order


def evaluation_loaders(
    task: Task, dataset: Any, split: str, settings: Eval, train: Train, data: Data, seed: int
) -> list[Loader]:
    """One for the whole split, and then one for a fixed sample if eval.max_examples is less. None without data."""
    if dataset is None and overrides(task, "evaluate"):
        return []
    _check(dataset, split)
    orders = [np.arange(len(dataset))]
    if settings.max_examples and settings.max_examples < len(dataset):
        shuffled = np.random.RandomState(derive_seed(seed, "sample", split)).permutation(len(dataset))
        orders.append(np.sort(shuffled[: settings.max_examples]))
    micro_batch_size = None if settings.batch_size else train.micro_batch_size
    batch_size = settings.batch_size or train.batch_size
    loading = Loading(seed, split, batch_size, micro_batch_size, data.workers, spawns=_spawns(data))
    return [Loader(dataset, loading._replace(total=len(each)), _collate(task), [each].__getitem__) for each in orders]


def _spawns(data: Data) -> bool:
    if data.worker_start == "auto":
        return sys.platform != "linux" or multiprocessing.get_start_method(allow_none=True) == "spawn"
    return data.worker_start == "spawn"


def _collate(task: Task) -> Any:
    return task.collate if overrides(task, "collate") else None


def _check(dataset: Any, split: str) -> None:
    if not (hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__")):
        raise UserError(f'dataset("{split}") must have a length and an index, but is a {type(dataset).__name__}')
    if len(dataset) == 0:
        raise UserError(f"the {split} data is empty")
