"""Moves a batch of any shape to a device."""

import copy
import dataclasses
from collections.abc import Mapping, MutableMapping
from types import SimpleNamespace
from typing import Any

import torch


def to_device(value: Any, device: torch.device) -> Any:
    if isinstance(value, torch.Tensor):
        return value.to(device, non_blocking=device.type == "cuda")
    if hasattr(value, "to"):
        return value.to(device)
    if isinstance(value, list | tuple):
        return getattr(value, "_make", type(value))(to_device(item, device) for item in value)
    if isinstance(value, Mapping):
        moved = copy.copy(value) if isinstance(value, MutableMapping) else {}
        for key, item in value.items():
            moved[key] = to_device(item, device)
        return moved
    if dataclasses.is_dataclass(value) or isinstance(value, SimpleNamespace):
        value = copy.copy(value)
        for name in list(getattr(value, "__dict__", None) or value.__slots__):
            object.__setattr__(value, name, to_device(getattr(value, name), device))  # it may be frozen
    return value
