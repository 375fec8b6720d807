"""Turns a state into JSON and named tensors, and back.

`torch.save` would be shorter, but writes a pickle. Here whatever JSON lacks gets a mark, such as {"$tensor": name}.
"""

from collections import Counter, OrderedDict, defaultdict, deque, namedtuple
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..errors import UserError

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
