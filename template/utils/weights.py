"""Weights as safetensors, under plain keys, whatever wraps or shards the model."""

import os
import re
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor, nn

from .errors import UserError
from .files import replacing
from .processes import is_main_process
from .shards import shard_like, whole


def unwrap(model: nn.Module) -> nn.Module:
    """The module inside DDP's and torch.compile's wrappers."""
    if isinstance(model, nn.parallel.DistributedDataParallel | nn.DataParallel):
        return unwrap(model.module)
    return unwrap(inner) if (inner := model._modules.get("_orig_mod")) is not None else model


def plain_state(model: nn.Module) -> dict[str, Tensor]:
    return {key.replace("_orig_mod.", ""): value for key, value in unwrap(model).state_dict().items()}


def host_copy(tensor: Tensor) -> Tensor:
    return tensor.detach().to("cpu", copy=True, memory_format=torch.contiguous_format)


def save_model(model: nn.Module, path: str | Path) -> None:
    """The main process writes, and for a sharded model all must call this. A tied weight is under each name."""
    gathered = ((key, whole(value)) for key, value in plain_state(model).items())
    tensors = {key: host_copy(value) for key, value in gathered if is_main_process()}
    if is_main_process():
        path = Path(path).expanduser()
        path.parent.mkdir(parents=True, exist_ok=True)
        with replacing(path) as partial:
            write_tensors(tensors, partial)


def write_tensors(tensors: dict[str, Tensor], path: Path) -> None:
    path.touch()
    mode = path.stat().st_mode
    try:
        save_file(tensors, path)
    except SafetensorError as error:
        code = re.search(r"os error (\d+)", str(error))
        raise OSError(int(code[1]), os.strerror(int(code[1])), str(path)) if code else error from None
    path.chmod(mode)  # safetensors makes it private


def load_model(model: nn.Module, path: str | Path, device: torch.device | str | None = None) -> nn.Module:
    """Loads the file into `model`, moves that to `device` if one is given, and returns it."""
    try:
        load_weights(model, load_file(Path(path).expanduser()))
    except (OSError, SafetensorError, UserError) as error:
        raise UserError(f"cannot load {path}: {error}") from None
    return model.to(device) if device is not None else model


def load_weights(model: nn.Module, weights: dict[str, Tensor]) -> None:
    model = unwrap(model)
    current = model.state_dict(keep_vars=True)
    keys = {key.replace("_orig_mod.", ""): key for key in current}
    filled = {id(current[keys[name]]) for name in weights if name in keys}  # one name of a tied weight is enough
    wrong = [name for name, key in keys.items() if id(current[key]) not in filled]
    wrong += [name for name, value in weights.items() if name not in keys or value.shape != current[keys[name]].shape]
    if wrong:
        raise UserError(f"the weights do not fit this model: {len(wrong)} differ, such as {', '.join(wrong[:3])}")
    model.load_state_dict({keys[n]: shard_like(value, current[keys[n]]) for n, value in weights.items()}, strict=False)
