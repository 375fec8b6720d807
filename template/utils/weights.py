"""Weights as safetensors, under plain keys, whatever wraps or shards the model."""

import json
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, Literal

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from .errors import UserError
from .frozen import frozen_tensors
from .packing import pack, unpack
from .processes import is_main_process
from .shards import Stored, is_sharded, loaded, local_part, shard_like
from .tensor_files import write_in_turn


def unwrap(model: nn.Module) -> nn.Module:
    """The module inside DDP's and torch.compile's wrappers."""
    if isinstance(model, nn.parallel.DistributedDataParallel | nn.DataParallel):
        return unwrap(model.module)
    return unwrap(inner) if (inner := model._modules.get("_orig_mod")) is not None else model


def plain_name(name: str) -> str:
    return name.replace("_orig_mod.", "")


def plain_state(model: nn.Module) -> dict[str, Any]:
    """Without what `freeze_pretrained` has declared."""
    frozen = frozen_tensors(model := unwrap(model))
    return {plain_name(key): value for key, value in model.state_dict().items() if key not in frozen}


def named_tensors(model: nn.Module) -> dict[str, Tensor]:
    """Parameters and buffers. A tied one is there once."""
    return dict([*model.named_parameters(), *model.named_buffers()])


def saved_tensors(model: nn.Module) -> list[tuple[str, Tensor]]:
    """Without the buffers that are not persistent, such as caches, and without frozen pretrained weights."""
    passing = {
        id(module._buffers.get(name)) for module in model.modules() for name in module._non_persistent_buffers_set
    }
    passing |= set(map(id, frozen_tensors(model).values()))
    return [(name, each) for name, each in named_tensors(model).items() if id(each) not in passing]


def list_tensors(model: nn.Module, *kinds: Literal["_parameters", "_buffers"]) -> list[Tensor]:
    """As `parameters()` or `buffers()` but with repeats, and ten times as quick, so that each step can look anew."""
    modules = [model]
    for module in modules:
        if module._modules:
            modules += [child for child in module._modules.values() if child is not None]
    return [each for module in modules for kind in kinds for each in vars(module)[kind].values() if each is not None]


def save_model(model: nn.Module, path: str | Path) -> None:
    """The main process writes, and for a sharded model all must call this. A tied weight is under each name."""
    if not (state := plain_state(model)):  # it is all frozen, and whoever asks for it wants those weights
        state = {plain_name(key): value for key, value in unwrap(model).state_dict().items()}
    packed, tensors = pack(state)
    others = {key: value for key, value in packed.items() if value != {"$tensor": key}}  # extra state, sparse tensors
    path = Path(path).expanduser()
    if is_main_process():
        path.parent.mkdir(parents=True, exist_ok=True)
    write_in_turn(tensors, path, {"state": json.dumps(packed)} if others else {}, is_main_process())


def read_weights(path: Path, model: nn.Module) -> dict[str, Any]:
    """Mapped from the file or, for a sharded model, `Stored`."""
    try:
        with safe_open(path, "pt") as file:

            def find(name: str) -> Stored:
                return Stored(name, file.get_slice(name).get_shape(), [path])

            packed = json.loads((file.metadata() or {}).get("state", "null"))
            packed = packed or {key: {"$tensor": key} for key in file.keys()}  # noqa: SIM118
            return unpack(packed, file.get_tensor, find if any(map(is_sharded, model.parameters())) else None)
    except (OSError, SafetensorError) as error:
        raise UserError(f"cannot load {path}: {error}") from None


def load_model(model: nn.Module, path: str | Path, device: torch.device | str | None = None) -> nn.Module:
    """Loads the file into `model`, moves that to `device` if one is given, and returns it."""
    weights = read_weights(Path(path).expanduser(), model)
    try:
        load_weights(model, weights)
    except UserError as error:
        raise UserError(f"cannot load {path}: {error}") from None
    return model.to(device) if device is not None else model


def load_weights(model: nn.Module, weights: dict[str, Any], strict: bool = True) -> None:
    """Buffers take the saved shape. Without `strict`, whatever does not fit is left out."""
    model = unwrap(model)
    tensors = dict([*model.named_parameters(remove_duplicate=False), *model.named_buffers(remove_duplicate=False)])
    keys = {plain_name(key): key for key in model.state_dict()}
    fitting, wrong, taken = {}, [], set()
    for name, value in weights.items():
        key = keys.get(name, name)
        now = tensors.get(key)
        if not isinstance(now, nn.Parameter) or is_lazy(now):
            fitting[key] = loaded(value)
            if isinstance(fitting[key], Tensor):
                _make_room(model, key, fitting[key])
        elif now.shape != value.shape:
            wrong.append(name)
        elif now.is_meta:  # it takes the value itself, which may be mapped from a file
            torch.utils.swap_tensors(now, nn.Parameter(loaded(value), now.requires_grad))
            taken.add(id(now))
        elif id(now) not in taken:
            fitting[key] = shard_like(value, now)
    missing, unexpected = model.load_state_dict(fitting, strict=False)
    filled = taken | {id(tensors[key]) for key in fitting if key in tensors}  # one name of a tied weight is enough
    filled |= set(map(id, frozen_tensors(model).values()))
    wrong = list(dict.fromkeys([*wrong, *unexpected, *(key for key in missing if id(tensors.get(key)) not in filled)]))
    if wrong and strict:
        raise UserError(f"the weights do not fit this model: {len(wrong)} differ, such as {', '.join(wrong[:3])}")


def _make_room(model: nn.Module, name: str, value: Tensor) -> None:
    """A buffer may have grown since the model was built, or have been None."""
    with suppress(AttributeError):  # it is no buffer
        now: Any = model.get_buffer(name)
        if now is None or (not is_lazy(now) and now.shape != value.shape):
            owner, _, attribute = name.rpartition(".")
            device = next(iter(named_tensors(model).values()), value).device
            setattr(model.get_submodule(owner), attribute, value.to(device, copy=True))


@torch.no_grad()
def put_back(model: nn.Module, values: dict[str, Tensor]) -> None:
    """Gives parameters and buffers values that were taken from this process's parts of them."""
    tensors = named_tensors(model)
    for name, value in values.items():
        if name not in tensors or local_part(tensors[name]).shape != value.shape:
            _make_room(model, name, value)
        else:
            local_part(tensors[name]).copy_(value)


@contextmanager
def keeping(model: nn.Module, tensors: Iterable[tuple[str, Tensor]]) -> Iterator[None]:
    """Gives these tensors of the model their exact bits back after the block. The copy waits in host memory."""
    frozen = frozen_tensors(model)
    changing = [(name, each) for name, each in tensors if not is_lazy(each) and name not in frozen]
    copies = {name: local_part(each.detach()).to("cpu", copy=True) for name, each in changing}
    try:
        yield
    finally:
        put_back(model, copies)
