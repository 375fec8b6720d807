"""Turns a state into JSON and safetensors files, and back.

`torch.save` would be shorter, but writes a pickle. Here whatever JSON lacks gets a mark, such as {"$tensor": name}.
The files are read and written by their layout, as the safetensors library needs all tensors in memory to write, and
keeps the pages that it has read.
"""

import functools
import itertools
import json
import math
from collections import Counter, OrderedDict, defaultdict, deque, namedtuple
from collections.abc import Callable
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
from ..errors import UserError
from ..files import atomic_write
from ..modules import map_leaves

LONG = 100  # from so many like items on, a list is stored as columns
PLAIN = (type(None), bool, int, float, str)
FACTORIES: dict[str, Any] = {kind.__name__: kind for kind in (int, float, list, set, dict)}


def pack(state: Any) -> tuple[Any, dict[str, Tensor]]:
    """Returns a state as JSON and named tensors. These share their memory with the state's, where they can."""
    packer = _Packer()
    return packer.pack(state, ""), packer.tensors


class _Packer:
    def __init__(self) -> None:
        self.tensors: dict[str, Tensor] = {}

    def pack(self, value: Any, name: str) -> Any:
        match value:
            case np.generic():
                return {"$scalar": self.pack(np.asarray(value), name)}
            case _ if isinstance(value, PLAIN):
                return value
            case Tensor():
                return self._tensor(value, name)
            case np.ndarray() if not value.dtype.hasobject:
                return self._array(value, name)
            case bytes():
                return {"$bytes": self.pack(np.frombuffer(value, np.uint8), name)}
            case Counter():
                return {"$counter": self.pack(dict(value), name)}
            case OrderedDict():
                return {"$ordered": self.pack(dict(value), name)}
            case defaultdict(default_factory=type() as factory) if factory in FACTORIES.values():
                return {"$default": self.pack(dict(value), name), "factory": factory.__name__}
            case dict() if not isinstance(value, defaultdict):
                items = {key: self.pack(item, f"{name}/{key}".lstrip("/")) for key, item in value.items()}
                if all(isinstance(key, str) and not key.startswith("$") for key in items):
                    return items
                return {"$items": [[self.pack(key, name), item] for key, item in items.items()]}
            case list():
                return self._sequence(value, name)
            case tuple() if hasattr(value, "_fields"):
                return {"$tuple": self._sequence(value, name), "fields": value._fields}
            case tuple():
                return {"$tuple": self._sequence(value, name)}
            case deque():
                return {"$deque": self._sequence(list(value), name), "maxlen": value.maxlen}
            case set():
                return {"$set": self._sequence(list(value), name)}
        raise UserError(
            f"{name} is a {type(value).__name__}, which cannot be saved without a pickle: "
            "a state may hold tensors, numpy arrays, numbers, text, and containers of them"
        )

    def _tensor(self, tensor: Tensor, name: str) -> Any:
        if tensor.layout != torch.strided:
            sparse = tensor.to_sparse_coo().coalesce()
            parts = self.pack([sparse.indices(), sparse.values(), list(sparse.shape)], name)
            return {"$sparse": parts, "layout": str(tensor.layout).removeprefix("torch.")}
        if tensor.dtype == torch.complex128:  # which safetensors lacks
            return {"$complex": self._tensor(torch.view_as_real(tensor), name)}
        while name in self.tensors:
            name += "'"
        self.tensors[name] = tensor
        return {"$tensor": name}

    def _array(self, array: np.ndarray, name: str) -> Any:
        flat = np.require(array, requirements=["C", "W"]).reshape(-1)
        is_numeric = array.dtype.kind in "biuf" and array.dtype.isnative and array.itemsize <= 8
        tensor = torch.from_numpy(flat.reshape(array.shape) if is_numeric else flat.view(np.uint8))
        kind = self.pack(np.lib.format.dtype_to_descr(array.dtype), name)
        return {"$array": self._tensor(tensor, name), "dtype": kind, "shape": array.shape}

    def _sequence(self, items: Any, name: str) -> Any:
        # A named tuple comes back as another class with the same fields.
        kinds = {getattr(kind, "_fields", kind) for kind in set(map(type, items))} if len(items) >= LONG else set()
        if len(kinds) == 1 and (columns := self._columns(items, name)):
            return columns
        return [self.pack(item, f"{name}/{index}") for index, item in enumerate(items)]

    def _columns(self, items: Any, name: str) -> Any:
        """A replay buffer's million transitions would be far too many tensors, and slow as JSON."""
        first = items[0]
        if type(first) in (bool, float) or (type(first) is int and max(map(abs, items)) < 2**63):
            return {"$numbers": self.pack(np.array(items), name)}
        if isinstance(first, np.generic) or (type(first) in (np.ndarray, Tensor) and _are_alike(items)):
            return {"$rows": self.pack(torch.stack(list(items)) if type(first) is Tensor else np.array(items), name)}
        if type(first) is dict and first and all(item.keys() == first.keys() for item in items):
            return {"$dicts": self.pack({key: [item[key] for item in items] for key in first}, name)}
        if isinstance(first, tuple | list) and 0 < len(first) < LONG and len(set(map(len, items))) == 1:
            columns = [[item[place] for item in items] for place in range(len(first))]
            return {"$columns": self.pack(columns, name), "like": self.pack(first, f"{name}/first")}
        return None


def _are_alike(arrays: Any) -> bool:
    is_dense = getattr(arrays[0], "layout", torch.strided) == torch.strided
    return is_dense and len({(array.shape, array.dtype) for array in arrays}) == 1


def unpack(packed: Any, get_tensor: Callable[[str], Tensor], find: Callable[[str], Any] | None = None) -> Any:
    """Undoes `pack`. With `find`, the state's own tensors are what that returns, and are not read yet."""

    def restore(value: Any) -> Any:
        match value:
            case {"$tensor": name}:
                return (find or get_tensor)(name)
            case {"$sparse": _} | {"$complex": _} | {"$array": _} | {"$rows": _} if find:
                return unpack(value, get_tensor)
            case {"$sparse": parts, "layout": layout}:
                sparse = torch.sparse_coo_tensor(*restore(parts), check_invariants=True).coalesce()
                return sparse.to_sparse(layout=getattr(torch, layout))
            case {"$complex": pairs}:
                return torch.view_as_complex(restore(pairs))
            case {"$array": tensor, "dtype": kind, "shape": shape}:
                dtype = np.lib.format.descr_to_dtype(restore(kind))
                return restore(tensor).numpy().reshape(-1).view(dtype).reshape(shape)
            case {"$scalar": array}:
                return restore(array)[()]
            case {"$bytes": array}:
                return restore(array).tobytes()
            case {"$items": items}:
                return {restore(key): restore(item) for key, item in items}
            case {"$tuple": items, "fields": fields}:
                return namedtuple("Row", fields)(*restore(items))
            case {"$tuple": items}:
                return tuple(restore(items))
            case {"$deque": items, "maxlen": maxlen}:
                return deque(restore(items), maxlen)
            case {"$counter": items}:
                return Counter(restore(items))
            case {"$ordered": items}:
                return OrderedDict(restore(items))
            case {"$default": items, "factory": factory}:
                return defaultdict(FACTORIES[factory], restore(items))
            case {"$set": items}:
                return set(restore(items))
            case {"$numbers": array}:
                return restore(array).tolist()
            case {"$rows": rows}:
                return list(restore(rows))
            case {"$dicts": columns}:
                by_key = restore(columns)
                return [dict(zip(by_key, row, strict=True)) for row in zip(*by_key.values(), strict=True)]
            case {"$columns": columns, "like": like}:
                kind = type(restore(like))
                return list(map(getattr(kind, "_make", kind), zip(*restore(columns), strict=True)))
            case dict():
                return {key: restore(item) for key, item in value.items()}
            case list():
                return list(map(restore, value))
        return value

    return restore(packed)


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
        self.entries  # noqa: B018
        self._kept_open = self.path.open("rb")

    def __del__(self) -> None:
        if self._kept_open:
            self._kept_open.close()

    @functools.cached_property
    def entries(self) -> dict[str, tuple[list[int], torch.dtype, int]]:
        """Each tensor's shape, type and place in the file."""
        with safe_open(self.path, "pt") as checked, self.path.open("rb") as file:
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
