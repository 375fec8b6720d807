"""A rank's share of a global batch, and how that is cut into micro-batches."""

import copy
import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Mapping, MutableMapping, Sequence
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch

from .datasets import Draw
from .fetching import Bad


class MicroBatch(NamedTuple):
    data: Any
    is_padding: bool  # it counts for nothing, and keeps a rank without examples in step with the others
    places: Sequence[int] | None  # of its examples; another library's loader does not tell
    offset: int = 0  # of its first example in the global batch


@dataclasses.dataclass
class Batch:
    """This rank's share of a global batch."""

    parts: list[MicroBatch]
    size: int  # over all ranks
    position: Any = None  # of data without an end: where the next batch starts
    checksum: int = 0
    draw: Draw | None = None  # for a replay
    bad: list[Bad] = dataclasses.field(default_factory=list)  # this rank's examples that raised
    left_out: int = 0  # such examples, over all ranks
    marks: Any = None  # what the loader notes once the batch is trained on

    def pin_memory(self) -> "Batch":
        """The DataLoader's pinning thread calls this."""
        return self._map(_pinned)

    def to(self, device: torch.device) -> "Batch":
        def move(value: Any) -> Any:
            is_async = device.type == "cuda" and isinstance(value, torch.Tensor)
            return _pinned(value).to(device, non_blocking=True) if is_async else value.to(device)

        return self._map(move)

    def _map(self, function: Callable[[Any], Any]) -> "Batch":
        parts = [part._replace(data=map_batch(function, part.data)) for part in self.parts]
        return dataclasses.replace(self, parts=parts)


def _pinned(value: Any) -> Any:
    """torch pins only dense tensors on the host, and none whose elements share memory, as after `expand`."""
    if not (isinstance(value, torch.Tensor) and value.is_cpu and value.layout == torch.strided):
        return value
    return (value.contiguous() if 0 in value.stride() else value).pin_memory()


def map_batch(function: Callable[[Any], Any], value: Any) -> Any:
    """Applies the function to all in a batch that has a method `to`, and keeps the containers' types."""
    if hasattr(value, "to"):
        return function(value)
    if isinstance(value, list | tuple):
        return getattr(value, "_make", type(value))(map_batch(function, item) for item in value)
    if isinstance(value, Mapping):
        mapped = copy.copy(value) if isinstance(value, MutableMapping) else {}
        for key, item in value.items():
            mapped[key] = map_batch(function, item)
        return mapped
    if dataclasses.is_dataclass(value) or isinstance(value, SimpleNamespace):
        value = copy.copy(value)
        for name in list(getattr(value, "__dict__", None) or value.__slots__):
            object.__setattr__(value, name, map_batch(function, getattr(value, name)))  # it may be frozen
    return value


@functools.cache
def micro_batch_rows(size: int, full_size: int, micro_batch_size: int | None, world_size: int) -> list[list[range]]:
    """Returns each rank's micro-batches within a global batch. All ranks have equally many, of nearly one size.

    Where their size divides the shares of a full batch, a short one too is cut alike on any number of ranks.
    """
    if micro_batch_size and full_size % (micro_batch_size * world_size) == 0:
        pieces = math.ceil(size / micro_batch_size)
    else:
        most = math.ceil(size / world_size)
        pieces = world_size * math.ceil(most / (micro_batch_size or most))
    count = math.ceil(pieces / world_size)
    edges = [min(size, math.ceil(size * index / pieces)) for index in range(world_size * count + 1)]
    rows = [range(start, end) for start, end in itertools.pairwise(edges)]
    return [rows[rank * count : (rank + 1) * count] for rank in range(world_size)]


def group_by_length(lengths: dict[int, int], most_tokens: int, most_examples: int | None) -> list[list[int]]:
    """Takes the length of each row. Returns groups of rows, the longest first, whose count times longest fits."""
    waiting, groups = sorted(lengths, key=lambda row: -lengths[row]), []
    while waiting:
        count = max(1, min(most_tokens // max(1, lengths[waiting[0]]), most_examples or most_tokens))
        groups.append(waiting[:count])
        del waiting[:count]
    return groups
