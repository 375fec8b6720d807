"""A model's weights as a safetensors file, under plain keys, whatever wraps or shards the model."""

import json
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from ..distributed.fsdp import is_sharded
from ..errors import UserError
from ..ranks import is_main_process
from ..remote import fetch
from .frozen import frozen_tensors, plain_state
from .modules import plain_name, resize_buffer, unwrap
from .serialize import pack, unpack
from .tensor_files import read_like, read_whole, tensors_of_file, write_tensors


def save_model(model: nn.Module, path: str | Path) -> None:
    """Writes the weights from rank 0. A tied weight is under each name. Collective if the model is sharded."""
    if not (state := plain_state(model)):  # it is all frozen, and whoever asks for it wants those weights
        state = {plain_name(key): value for key, value in unwrap(model).state_dict().items()}
    write_weights(state, Path(path).expanduser())


def write_weights(state: dict[str, Any], path: Path) -> None:
    packed, tensors = pack(state)
    has_others = any(value != {"$tensor": key} for key, value in packed.items())  # extra state, sparse tensors
    if is_main_process():
        path.parent.mkdir(parents=True, exist_ok=True)
    write_tensors(tensors, path, {"state": json.dumps(packed)} if has_others else {}, is_main_process())


def load_model(model: nn.Module, path: str | Path, device: torch.device | str | None = None) -> nn.Module:
    """Loads the file into `model`, moves that to `device` if one is given, and returns it."""
    weights = read_weights(Path(path).expanduser(), model)
    try:
        load_weights(model, weights)
    except UserError as error:
        raise UserError(f"cannot load {path}: {error}") from None
    return model.to(device) if device is not None else model


def read_weights(path: Path, model: nn.Module) -> dict[str, Any]:
    """Returns tensors that are mapped from the file or, for a sharded model, still stored in it."""
    try:
        with safe_open(fetch(path), "pt") as file:
            packed = json.loads((file.metadata() or {}).get("state", "null"))
            packed = packed or {key: {"$tensor": key} for key in file.keys()}  # noqa: SIM118
            find = tensors_of_file(path).__getitem__ if any(map(is_sharded, model.parameters())) else None
            return unpack(packed, file.get_tensor, find)
    except (OSError, SafetensorError) as error:
        raise UserError(f"cannot load {path}: {error}") from None


def load_weights(model: nn.Module, weights: dict[str, Any], strict: bool = True) -> list[str]:
    """Loads the weights that fit, and returns the keys of the others. With `strict`, there must be none.

    Buffers take the saved shape.
    """
    model = unwrap(model)
    tensors = dict([*model.named_parameters(remove_duplicate=False), *model.named_buffers(remove_duplicate=False)])
    keys = {plain_name(key): key for key in model.state_dict()}
    fitting, wrong_shape, swapped = {}, [], set()
    for name, value in weights.items():
        key = keys.get(name, name)
        current = tensors.get(key)
        if not isinstance(current, nn.Parameter) or is_lazy(current):
            fitting[key] = read_whole(value)
            if isinstance(fitting[key], Tensor):
                resize_buffer(model, key, fitting[key])
        elif current.shape != value.shape:
            wrong_shape.append(name)
        elif current.is_meta:  # it takes the value itself, which may be mapped from a file
            torch.utils.swap_tensors(current, nn.Parameter(read_whole(value), current.requires_grad))
            swapped.add(id(current))
        elif id(current) not in swapped:
            fitting[key] = read_like(value, current)
    missing, unexpected = model.load_state_dict(fitting, strict=False)
    filled = swapped | {id(tensors[key]) for key in fitting if key in tensors}  # one name of a tied weight is enough
    filled |= set(map(id, frozen_tensors(model).values()))
    unfilled = [key for key in missing if id(tensors.get(key)) not in filled]
    misfits = list(dict.fromkeys([*wrong_shape, *unexpected, *unfilled]))
    if strict:
        require_no_misfits(misfits)
    return misfits


def require_no_misfits(keys: list[str]) -> None:
    if keys:
        raise UserError(f"the weights do not fit this model: {len(keys)} differ, such as {', '.join(keys[:3])}")
