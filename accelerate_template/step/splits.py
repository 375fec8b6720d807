"""Opens a task's splits, and builds their loaders."""

import math
import multiprocessing
import sys
from collections.abc import Iterable
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch

from ..config.schema import Data, Eval, Train
from ..console import note
from ..data.datasets import Endless, Feed, RolloutFeed, Rollouts, is_indexed
from ..data.loader import Collate, Loader, LoaderSettings
from ..data.orders import LARGE, Order, shuffled
from ..data.own_loader import Batches, OwnLoader
from ..data.seeds import Seed, derive_seed, generator_states, reseed
from ..data.shards import Mixture, Shards
from ..data.stream_loaders import ShardsOnce, StreamLoader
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
        before, generators = _attributes(task), generator_states()
        datasets[split] = dataset = task.dataset(split)
        if isinstance(dataset, torch.utils.data.DataLoader):
            problem = f'dataset("{split}") returns a DataLoader, but the loop makes the batches'
            raise UserError(f"{problem}: return its dataset, or Batches(loader) if each process has its own part")
        is_drawn |= seed is not None and generator_states() != generators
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
    settings = _settings(task, "train", train, data, seed)._replace(max_bad_examples=data.max_bad_examples)
    if train.rollouts and not isinstance(dataset, Rollouts):
        problem = f'train.rollouts needs Rollouts from dataset("train"), which {type(task).__name__} does not give'
        raise UserError(problem)
    if not is_indexed(dataset) and (endless := _endless_loader(task, dataset, settings, train, data, device)):
        if train.epochs:
            raise UserError("the training data has no known length: use train.steps or train.time, not train.epochs")
        return endless, None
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


def _settings(task: Task, split: str, train: Train, data: Data, seed: int) -> LoaderSettings:
    settings = LoaderSettings(seed, split, train.batch_size, train.micro_batch_limit, data.workers)
    settings = settings._replace(spawns=_spawns_workers(data))
    if not train.micro_batch_tokens:
        return settings
    if not overrides(task, "example_length"):
        raise UserError(f"train.micro_batch_tokens needs {type(task).__name__}.example_length(example)")
    return settings._replace(micro_batch_tokens=train.micro_batch_tokens, length_of=task.example_length)


def _endless_loader(
    task: Task, dataset: Any, settings: LoaderSettings, train: Train, data: Data, device: torch.device
) -> Loader | None:
    dataset = getattr(dataset, "in_earlier_order", None) or dataset
    if isinstance(dataset, Shards | Mixture):
        return StreamLoader(dataset, settings, own_collate(task), data)
    if isinstance(dataset, Batches):
        return OwnLoader(dataset, settings, lambda: _reopen(task, "train"), task.config.run.allow_changes)
    if isinstance(dataset, Endless):
        return Loader(dataset, settings, own_collate(task))
    if isinstance(dataset, Rollouts):
        feed: Endless = RolloutFeed(dataset, train.rollouts, settings.seed, device, task.run_link.autocast)
    elif isinstance(dataset, Iterable):
        feed = Feed(dataset, lambda: task.dataset("train"), settings.seed, device)
    else:
        return None
    if data.workers:
        note(
            "data.workers has no effect on the task's own iterable, whose state workers would fork. Shards can use them"
        )
    return Loader(feed, settings._replace(workers=0), own_collate(task))


def _reopen(task: Task, split: str) -> Any:
    reseed(derive_seed(task.config.seed, Seed.DATASET, split))
    return task.dataset(split)


def _is_too_small(task: Task, loader: Loader, size: int) -> bool:
    """BatchNorm cannot train on a micro-batch of one example, so such a last batch is filled from the next epoch."""
    has_single = any(len(rows) == 1 for share in loader.all_shares(size) for rows in share)
    return has_single and any(is_batch_norm(module) and module.training for module in task.modules())


def epoch_order(task: Task, length: int, seed: int, epoch: int) -> Order:
    reseed(own_seed := derive_seed(seed, Seed.EPOCH, epoch))
    if (own := task.epoch_order(epoch)) is None:
        return _shuffled(task, length, own_seed) if length >= LARGE else np.random.permutation(length)
    if isinstance(own, torch.Tensor):
        own = own.cpu().numpy()
    own = own if isinstance(own, np.ndarray) else list(own)
    if len(own) and np.ndim(own[0]):
        raise UserError(
            f"{type(task).__name__}.epoch_order gives batches, as a batch sampler does, but must give single indices. "
            "To put examples of like length together, set train.micro_batch_tokens and write example_length"
        )
    order = np.array(own)  # a copy, as a checkpoint may still be writing the last one
    if order.dtype.kind not in "iu" or not len(order) or order.min() < 0 or order.max() >= length:
        raise UserError(f"{type(task).__name__}.epoch_order must give whole numbers from 0 to {length - 1}")
    return order.astype(np.int64, copy=False)


def _shuffled(task: Task, length: int, seed: int) -> Order:
    return np.random.RandomState(seed).permutation(length) if task.config.hold_out.is_legacy else shuffled(length, seed)


def evaluation_loaders(
    task: Task, dataset: Any, split: str, settings: Eval, train: Train, data: Data, seed: int
) -> list[Loader]:
    """Returns one for the whole split, and then one for a fixed sample if eval.max_examples is less."""
    if dataset is None and overrides(task, "evaluate"):
        return []
    common, most, collate = _settings(task, split, train, data, seed), settings.max_examples, own_collate(task)
    if settings.batch_size:
        common = common._replace(batch_size=settings.batch_size, micro_batch_size=None)
    if isinstance(dataset, Batches):
        return [OwnLoader(dataset, common, lambda: _reopen(task, split), may_change=True)]
    if isinstance(dataset, Shards):
        return [ShardsOnce(dataset, common._replace(total=total), collate) for total in dict.fromkeys([None, most])]
    _require_examples(dataset, split)
    orders: list[Order] = [range(len(dataset))]
    if most and most < len(dataset):
        orders.append(np.sort(_shuffled(task, len(dataset), derive_seed(seed, Seed.EVAL_SAMPLE, split))[:most]))

    def loader(order: Order) -> Loader:
        return Loader(dataset, common._replace(total=len(order)), collate, lambda epoch: order)

    return [loader(order) for order in orders]


def own_collate(task: Task) -> Collate | None:
    return task.collate if overrides(task, "collate") else None


def _spawns_workers(data: Data) -> bool:
    if data.worker_start == "auto":
        return sys.platform != "linux" or multiprocessing.get_start_method(allow_none=True) == "spawn"
    return data.worker_start == "spawn"


def _require_examples(dataset: Any, split: str) -> None:
    if not (hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__")):
        problem = f'dataset("{split}") must have a length and an index, but is a {type(dataset).__name__}'
        raise UserError(f"{problem}. For a stream, return Shards")
    if len(dataset) == 0:
        raise UserError(f"the {split} data is empty" + (". Give more rows, or data.val_path" if split == "val" else ""))
