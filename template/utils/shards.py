"""One way to handle plain tensors, FSDP's sharded ones, and those that are still in their files."""

from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor
from torch.utils._pytree import tree_map_only


def is_sharded(tensor: Any) -> bool:
    return type(tensor).__name__ == "DTensor"  # importing it would slow every start


def local_part(tensor: Any) -> Tensor:
    return tensor.to_local() if is_sharded(tensor) else tensor


def whole(tensor: Any) -> Tensor:
    """The full tensor. For a sharded one, every process must call this."""
    return tensor.full_tensor() if is_sharded(tensor) else tensor


def shards_of(tensor: Any) -> int:
    return tensor.device_mesh.shape[-1] if is_sharded(tensor) else 1


def replicas_of(tensor: Any) -> int:
    """How many processes hold the same part of a sharded tensor."""
    return tensor.device_mesh.size() // shards_of(tensor)


def rows_of(length: int, shard: int, shards: int) -> range:
    """FSDP's rule. The last shards may be short or empty."""
    most = -(-length // shards)
    return range(min(length, shard * most), min(length, (shard + 1) * most))


class Stored:
    """A tensor in safetensors files, each of which holds one shard of its rows."""

    def __init__(self, name: str, shape: list[int], files: list[Path]) -> None:
        self.name, self.shape, self.files = name, torch.Size(shape), files

    def read(self, rows: range | None = None) -> Tensor:
        pieces = []
        for shard, path in enumerate(self.files):
            held = rows_of(self.shape[0], shard, len(self.files)) if self.shape else range(1)
            wanted = held if rows is None else range(max(rows.start, held.start), min(rows.stop, held.stop))
            if wanted or shard == 0:
                with safe_open(path, "pt") as file:  # for each tensor anew, which lets go of the pages that were read
                    piece = file.get_tensor(self.name)
                    start = wanted.start - held.start
                    pieces.append((piece[start : start + len(wanted)] if self.shape else piece).clone())
        return pieces[0] if len(pieces) == 1 else torch.cat(pieces)


def loaded(state: Any) -> Any:
    """With whatever is still `Stored` in it read whole."""
    return tree_map_only(Stored, Stored.read, state)


def shard_like(tensor: Tensor | Stored, like: Any) -> Tensor:
    """This process's part of a full tensor, laid out as `like` is. Fused optimizers rely on equal strides."""
    if tensor.shape != like.shape or not is_sharded(like):
        full = tensor.read() if isinstance(tensor, Stored) else tensor
        needs_strides = full.shape == like.shape and not like.is_contiguous()
        return torch.empty_like(like, dtype=full.dtype).copy_(full) if needs_strides else full
    mesh = like.device_mesh
    rows = rows_of(len(like), mesh.get_coordinate()[-1], mesh.shape[-1])
    part = tensor.read(rows) if isinstance(tensor, Stored) else tensor[rows.start : rows.stop]
    return type(like).from_local(part.to(like.device), mesh, like.placements, shape=like.shape, stride=like.stride())
