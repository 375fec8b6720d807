"""Tells whether examples, or settings, are the same."""

import dataclasses
import hashlib
import json
import zlib
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch


def checksum(value: Any, so_far: int = 0) -> int:
    """Of the tensors, arrays, pictures, numbers and text in a value. Other objects do not count."""
    if dataclasses.is_dataclass(value):
        value = [getattr(value, field.name) for field in dataclasses.fields(value)]
    if isinstance(value, Mapping | list | tuple):
        for item in value.values() if isinstance(value, Mapping) else value:
            so_far = checksum(item, so_far)
        return so_far
    if isinstance(value, torch.Tensor):
        value = value.detach().to_dense().cpu().contiguous().view(-1).view(torch.uint8).numpy()
    if isinstance(value, str | int | float):
        return zlib.crc32(repr(value).encode(), so_far)
    if hasattr(value, "__array_interface__") and not (array := np.asarray(value)).dtype.hasobject:
        return zlib.crc32(array.tobytes(), so_far)
    return so_far


def digest(value: Any) -> str:
    """Of anything that JSON can hold."""
    return hashlib.sha256(json.dumps(value, sort_keys=True, default=str).encode()).hexdigest()[:32]
