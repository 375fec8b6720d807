"""The kinds of dataset that the loader knows beside torch's: arrays, iterables and rollouts."""

import dataclasses
import functools
import itertools
import math
import sys
import zlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import numpy as np
import torch

from ..console import note, warn
from ..distributed.agreement import require_on_all
from ..distributed.rendezvous import run_on_each
from ..errors import RunError, UserError
from ..ranks import is_distributed
from .seeds import Seed, derive_seed, reseed

MOST_EMPTY_ROLLOUTS = 100  # in a row, where no budget counts them
USE_SHARES = "Let one process make each example, and give it to all, by the task's map_shares"


class Batched(ABC):
    """A dataset without randomness, whose `__getitem__` takes an array of indices as well as one index."""

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def __getitem__(self, index: Any) -> Any: ...


class Arrays(Batched):
    """Named arrays with one row for each example: in memory, mapped from a file, or tensors on a device."""

    def __init__(self, **arrays: Any) -> None:
        self.arrays = {
            name: array if _must_stay_a_tensor(array) else np.asarray(array) for name, array in arrays.items()
        }

    def __len__(self) -> int:
        return len(next(iter(self.arrays.values())))

    def __getitem__(self, index: Any) -> dict[str, torch.Tensor]:
        return {
            name: torch.from_numpy(np.asarray(array.take(index, axis=0)))
            if isinstance(array, np.ndarray)
            else array[torch.as_tensor(index)]
            for name, array in self.arrays.items()
        }

    def identities(self) -> Iterator[bytes]:
        """Gives each example as bytes, by which a run finds those that are in two splits."""
        columns = [array if isinstance(array, np.ndarray) else array.cpu().float() for array in self.arrays.values()]
        return (b"".join(np.asarray(cell).tobytes() for cell in row) for row in zip(*columns, strict=False))


def _must_stay_a_tensor(array: object) -> bool:
    return isinstance(array, torch.Tensor) and (not array.is_cpu or array.dtype == torch.bfloat16)


class Draw(NamedTuple):
    """A global batch of data without an end."""

    dataset: Any
    indices: np.ndarray
    position: Any  # where the next batch starts; a checkpoint holds it
    checksum: int = 0  # of the examples, if ranks could disagree on them


class Endless(ABC):
    """Training data without a length."""

    @abstractmethod
    def draws(self, size: int, position: Any) -> Iterator[Draw]:
        """Gives the global batches that follow a position, or None for the start."""


class Feed(Endless):
    """A task's own iterable. Every rank reads all of its items, under the same seeds and just before their step.

    An item that is `Batched`, such as `Arrays`, is a whole global batch.
    """

    def __init__(self, iterable: Any, reopen: Callable[[], Any], seed: int, device: torch.device) -> None:
        self.iterable, self.reopen, self.seed, self.device = iterable, reopen, seed, device
        self.has_state = has_state(iterable) and not _has_shuffle_buffer(iterable)
        self.is_restored = False
        self.passes = 0

    def draws(self, size: int, position: int | None) -> Iterator[Draw]:
        items, used = self._items(), position or 0
        read = first_read = used if self.is_restored else 0
        if read < used and has_state(self.iterable):
            note(f"the stream's state lacks its shuffle buffer, so its first {used:,} examples are read again")
        elif read < used:
            warn(
                f"the training data has no state_dict and load_state_dict, so its first {used:,} examples are read "
                "again. That is exact only if they do not depend on the weights."
            )
        while True:
            reseed(derive_seed(self.seed, Seed.FEED, read), self.device)
            first = next(items)
            batch = first if isinstance(first, Batched) else [first, *itertools.islice(items, size - 1)]
            if len(batch) > size or not len(batch):
                raise UserError(f"the training data gave a batch of {len(batch)}, but train.batch_size is {size}")
            if read == first_read and is_distributed() and not isinstance(first, Batched):
                note("every process reads all of this iterable. If it comes from files, Shards would share that work")
            read += len(batch)
            if read > used:
                yield Draw(batch, np.arange(len(batch)), read, shared_checksum(batch))

    def _items(self) -> Iterator[Any]:
        may_be_spent = self.is_restored
        while True:
            if hasattr(self.iterable, "set_epoch"):  # as the datasets library's streams have
                self.iterable.set_epoch(self.passes)
            is_empty = True
            for item in self.iterable:
                is_empty = False
                yield item
            if is_empty and not may_be_spent:
                raise UserError("the training data is empty; one that ends must start again in `__iter__`")
            self.passes, may_be_spent = self.passes + 1, False
            if isinstance(self.iterable, Iterator):  # a generator can be read only once
                self.iterable = self.reopen()

    def state_dict(self) -> dict[str, Any]:
        return {"passes": self.passes, "own": self.iterable.state_dict()} if self.has_state else {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if self.has_state and state:
            self.passes, self.is_restored = state["passes"], True
            self.iterable.load_state_dict(state["own"])


class Rollouts:
    """Training data for on-policy work: `collect(number)` gives a rollout's examples, as a list or `Arrays`.

    Every process calls it under one seed, without gradients, and must get the same examples. They are trained on
    `epochs` times, shuffled. If `collect` has `state_dict` and `load_state_dict`, checkpoints hold its state.
    """

    def __init__(self, collect: Callable[[int], Any], epochs: int = 1) -> None:
        if not (isinstance(epochs, int) and epochs >= 1):
            raise UserError(f"Rollouts needs a whole number of epochs from 1, not {epochs!r}")
        self.collect, self.epochs = collect, epochs
        self.is_skipping = False

    def skip_rest(self) -> None:
        """Drops what is left of the rollout after this step. All processes must call it alike."""
        self.is_skipping = True


class RolloutFeed(Endless):
    """Collects `Rollouts`, and deals them out in batches. `limit` is train.rollouts."""

    def __init__(
        self,
        rollouts: Rollouts,
        limit: int | None,
        seed: int,
        device: torch.device,
        autocast: Callable[[], AbstractContextManager[object]],
    ) -> None:
        self.rollouts, self.limit, self.seed, self.device, self.autocast = rollouts, limit, seed, device, autocast
        self.number = 0  # of the rollout in use, or else of the next
        self.examples: Arrays | list[Any] = []
        self.used = 0  # examples of it that steps have trained on, over its epochs

    @property
    def finished(self) -> float:
        """The rollouts that are over, and the share of this one."""
        return self.number + (self.used / (len(self.examples) * self.rollouts.epochs) if self.used else 0)

    def draws(self, size: int, position: None) -> Iterator[Draw]:
        while len(self.examples) or self._collect():
            number, examples = self.number, self.examples
            checksum, orders = shared_checksum(examples), {}
            while self.number == number:
                epoch, start = divmod(self.used, len(examples))
                if epoch not in orders:
                    shuffler = np.random.RandomState(derive_seed(self.seed, Seed.ROLLOUT_ORDER, number, epoch))
                    orders = {epoch: shuffler.permutation(len(examples))}
                yield Draw(examples, orders[epoch][start : start + size], None, checksum)

    def advance(self, size: int) -> None:
        """Counts a step's examples. Only then does `draws` move on."""
        self.used += size
        if self.rollouts.is_skipping:
            require_on_all("skip_rest")
        if self.rollouts.is_skipping or self.used >= len(self.examples) * self.rollouts.epochs:
            self.number, self.examples, self.used = self.number + 1, [], 0

    def _collect(self) -> bool:
        """Collects until a rollout has examples. Returns False if the budget ends first. Collective."""
        first = self.number
        while self.number < (self.limit or math.inf):
            reseed(derive_seed(self.seed, Seed.ROLLOUT, self.number), self.device)
            with torch.no_grad(), self.autocast():
                examples = self.rollouts.collect(self.number)
            if not isinstance(examples, list | Arrays):
                raise UserError(f"collect must return a list or Arrays, not a {type(examples).__name__}")
            if len(set(run_on_each(functools.partial(len, examples)))) > 1:
                raise RunError(
                    f"the processes collected unequally many examples in rollout {self.number}. {USE_SHARES}"
                )
            self.examples, self.rollouts.is_skipping = examples, False
            if len(examples):
                return True
            self.number += 1
            if not self.limit and self.number - first >= MOST_EMPTY_ROLLOUTS:
                raise RunError(f"{MOST_EMPTY_ROLLOUTS} rollouts in a row were empty, so there is nothing to learn from")
        return False

    def state_dict(self) -> dict[str, Any]:
        collect: Any = self.rollouts.collect
        return {
            "number": self.number,
            "used": self.used,
            "examples": self.examples.arrays if isinstance(self.examples, Arrays) else self.examples,
            "own": collect.state_dict() if has_state(collect) else None,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.number, self.used, examples = state["number"], state["used"], state["examples"]
        self.examples = Arrays(**examples) if isinstance(examples, dict) else examples
        if state["own"] is not None:
            self.rollouts.collect.load_state_dict(state["own"])  # type: ignore[attr-defined]


def has_state(value: object) -> bool:
    return hasattr(value, "state_dict") and hasattr(value, "load_state_dict")


def is_hub_stream(value: object) -> bool:
    """Tells whether it is a `datasets.IterableDataset`, without the slow import."""
    return isinstance(value, getattr(sys.modules.get("datasets"), "IterableDataset", ()))


def stages_of(stream: Any) -> list[Any]:
    """Returns the stages of a `datasets` pipeline, of which that library has no public list."""
    stages = [stream._ex_iterable]
    for stage in stages:
        stages += [stage.ex_iterable] if hasattr(stage, "ex_iterable") else getattr(stage, "ex_iterables", [])
    return stages


def _has_shuffle_buffer(iterable: object) -> bool:
    """The state of a `datasets` stream lacks that buffer, and so does the state of an iterable around one."""
    streams = filter(is_hub_stream, [iterable, *getattr(iterable, "__dict__", {}).values()])
    return any("BufferShuffled" in type(stage).__name__ for stream in streams for stage in stages_of(stream))


def is_indexed(dataset: object) -> bool:
    has_index = hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__")
    return has_index and not isinstance(dataset, torch.utils.data.IterableDataset)


def shared_checksum(examples: Batched | list[Any]) -> int:
    """Returns a checksum of examples that all ranks must have alike. One process alone needs none."""
    if not is_distributed():
        return 0
    return checksum(examples[np.arange(len(examples))] if isinstance(examples, Batched) else examples)


def leaves_of(value: Any) -> Iterator[Any]:
    """Gives what is in nested dicts, lists, tuples and dataclasses."""
    if dataclasses.is_dataclass(value):
        value = [getattr(value, field.name) for field in dataclasses.fields(value)]
    if isinstance(value, Mapping | list | tuple):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from leaves_of(item)
    else:
        yield value


def checksum(value: Any, so_far: int = 0) -> int:
    """Returns a checksum of the tensors, arrays, pictures, numbers and text in a value. Other objects do not count."""
    for leaf in leaves_of(value):
        if isinstance(leaf, torch.Tensor):
            leaf = leaf.detach().to_dense().cpu().contiguous().view(-1).view(torch.uint8).numpy()
        if isinstance(leaf, str | int | float):
            so_far = zlib.crc32(repr(leaf).encode(), so_far)
        elif hasattr(leaf, "__array_interface__") and not (array := np.asarray(leaf)).dtype.hasobject:
            so_far = zlib.crc32(array.tobytes(), so_far)
    return so_far
