"""Reads and writes safetensors files a tensor at a time, or a shard's rows at a time.

The safetensors library needs all tensors in memory to write, and keeps the pages that it has read.
"""

import functools
import itertools
import json
import math
from contextlib import ExitStack, nullcontext
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import torch
from safetensors import safe_open
from safetensors.torch import save
from torch import Tensor

from ..distributed.fsdp import full_tensor, is_sharded, shard_rows, sharded_like
from ..distributed.rendezvous import barrier
from ..files import atomic_write
from ..remote import fetch, url_of
from .modules import map_leaves


def host_copy(tensor: Tensor) -> Tensor:
    """Copies into memory from numpy, which asks for huge pages. Touching small ones would take most of the time."""
    return _empty_on_host(list(tensor.shape), tensor.dtype).copy_(tensor.detach())


def _empty_on_host(shape: list[int], dtype: torch.dtype) -> Tensor:
    size = math.prod(shape) * dtype.itemsize
    return torch.from_numpy(np.empty(max(1, size), np.uint8))[:size].view(dtype).view(shape)


def _bytes_of(tensor: Tensor) -> memoryview:
    return tensor.view(-1).view(torch.uint8).numpy().data


def write_tensors(tensors: dict[str, Tensor], path: Path, metadata: dict[str, str], is_writer: bool = True) -> None:
    """Writes a safetensors file, and takes each tensor out of the dict as it goes. Collective if any is sharded."""
    has_shards = any(map(is_sharded, tensors.values()))
    names = sorted(tensors, key=lambda name: (-tensors[name].element_size(), name))  # so that each is aligned
    ends = itertools.accumulate(tensors[name].numel() * tensors[name].element_size() for name in names)
    header = {
        name: {"dtype": _code_of(tensors[name].dtype), "shape": list(tensors[name].shape), "data_offsets": offsets}
        for name, offsets in zip(names, itertools.pairwise([0, *ends]), strict=True)
    }
    text = json.dumps(({"__metadata__": metadata} if metadata else {}) | header).encode()
    text += b" " * (-len(text) % 8)
    with ExitStack() as stack:
        if is_writer:
            file = stack.enter_context(stack.enter_context(atomic_write(path)).open("wb"))
            file.write(len(text).to_bytes(8, "little") + text)
        for tensor in (tensors.pop(name).detach() for name in names):
            if is_sharded(tensor):
                barrier()  # the disk may be slow
                tensor = full_tensor(tensor)
            if is_writer:
                file.write(_bytes_of(tensor.cpu().contiguous()))
    if has_shards:
        barrier()


@functools.cache
def _code_of(dtype: torch.dtype) -> str:
    return json.loads(save({"": torch.empty(0, dtype=dtype)})[8:])[""]["dtype"]


class TensorFile:
    """A safetensors file whose header is parsed once, and of which only the wanted rows are read."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._kept_open: BinaryIO | None = None

    def keep_open(self) -> None:
        """Lets the file be read even if a live run deletes it meanwhile."""
        if not url_of(self.path):  # a copy is fetched only if it is read
            self.entries  # noqa: B018
            self._kept_open = self.path.open("rb")

    def __del__(self) -> None:
        if self._kept_open:
            self._kept_open.close()

    @functools.cached_property
    def entries(self) -> dict[str, tuple[list[int], torch.dtype, int]]:
        """Each tensor's shape, type and place in the file."""
        with safe_open(fetch(self.path), "pt") as checked, self.path.open("rb") as file:
            header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
            header.pop("__metadata__", None)
            one_of_each = {entry["dtype"]: name for name, entry in header.items()}
            dtypes = {code: checked.get_tensor(name).dtype for code, name in one_of_each.items()}
            return {
                name: (entry["shape"], dtypes[entry["dtype"]], file.tell() + entry["data_offsets"][0])
                for name, entry in header.items()
            }

    def read(self, name: str, rows: range | None = None) -> Tensor:
        shape, dtype, offset = self.entries[name]
        if rows is not None:
            offset += rows.start * math.prod(shape[1:]) * dtype.itemsize
            shape = [len(rows), *shape[1:]]
        tensor = _empty_on_host(shape, dtype)
        with nullcontext(self._kept_open) if self._kept_open else self.path.open("rb") as file:
            file.seek(offset)
            if file.readinto(_bytes_of(tensor)) != tensor.nbytes:  # type: ignore[attr-defined]
                raise OSError(f"{self.path} ends too early")
        return tensor


class StoredTensor:
    """A tensor that is still in safetensors files, each of which holds one shard of its rows."""

    def __init__(self, name: str, shape: list[int], files: list[TensorFile]) -> None:
        self.name, self.shape, self.files = name, torch.Size(shape), files

    def read(self, rows: range | None = None) -> Tensor:
        if len(self.files) == 1:
            return self.files[0].read(self.name, rows)
        wanted = range(self.shape[0]) if rows is None else rows
        pieces = []
        for shard, file in enumerate(self.files):
            held = shard_rows(self.shape[0], shard, len(self.files))
            if within := range(max(wanted.start, held.start) - held.start, min(wanted.stop, held.stop) - held.start):
                pieces.append(file.read(self.name, within))
        if not pieces:
            return self.files[0].read(self.name, range(0))
        return pieces[0] if len(pieces) == 1 else torch.cat(pieces)


def tensors_of_file(path: Path) -> dict[str, StoredTensor]:
    file = TensorFile(path)
    return {name: StoredTensor(name, shape, [file]) for name, (shape, _, _) in file.entries.items()}


def read_whole(state: Any) -> Any:
    """Returns the state with each `StoredTensor` in it read."""
    return map_leaves(StoredTensor, StoredTensor.read, state)


def read_like(value: Tensor | StoredTensor, like: Tensor) -> Tensor:
    """Returns this rank's part of a whole tensor, laid out as `like` is. Fused optimizers rely on equal strides."""
    fits = value.shape == like.shape
    if fits and is_sharded(like):
        read_rows = value.read if isinstance(value, StoredTensor) else lambda rows: value[rows.start : rows.stop]
        return sharded_like(like, read_rows)
    whole = value.read() if isinstance(value, StoredTensor) else value
    return torch.empty_like(like, dtype=whole.dtype).copy_(whole) if fits and not like.is_contiguous() else whole
