"""Exponential moving averages of a model: as a second network, or as weights that are swapped in."""

import copy
import math
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any, Literal, Self

import torch
from torch import Tensor, nn

Decay = Literal["constant", "warmup", "cosine"]
# A tensor's module and its name there. The tensor itself may be replaced, as by `.to()` and FSDP.
Slot = tuple[nn.Module, str]


@torch.no_grad()
def soft_update(target: nn.Module, source: nn.Module, tau: float) -> None:
    """Sets target to (1 - tau) * target + tau * source, in parameters and buffers. Integer buffers are copied."""
    for ours, theirs in _lerp_weights(_pair_slots(target, source), tau):
        if ours.is_floating_point() and ours.layout == torch.strided:  # a mask's -inf would become NaN
            theirs = torch.where(ours.isfinite() & theirs.isfinite(), ours.lerp(theirs.to(ours), tau), theirs)
        ours.copy_(theirs)


class _DecaySchedule:
    """The decay is `constant`; or has a `warmup` that keeps it below (1 + k) / (10 + k) at update k; or rises to 1 on a
    `cosine` (Grill et al., 2020), over `steps` updates or by the fraction done that you pass to `update`."""

    def _set_decay(self, decay: float, schedule: Decay, steps: int | None) -> None:
        if not 0 <= decay <= 1 or schedule not in ("constant", "warmup", "cosine"):
            raise ValueError("decay must be from 0 to 1, and schedule one of constant, warmup and cosine")
        self.decay, self.schedule, self.steps, self.updates = decay, schedule, steps, 0

    def current_decay(self, done: float | None = None) -> float:
        if self.schedule == "constant":
            return self.decay
        if self.schedule == "warmup":
            return min(self.decay, (1 + self.updates) / (10 + self.updates))
        if done is None:
            if not self.steps:
                raise ValueError("a cosine decay needs `steps`, or the fraction done in `update`")
            done = self.updates / self.steps
        return 1 - (1 - self.decay) * (1 + math.cos(math.pi * min(done, 1))) / 2


class EMA(_DecaySchedule, nn.Module):
    """A frozen average of `model` in `.module`, to call as a target network. Update it after each optimizer step."""

    def __init__(self, model: nn.Module, decay: float, schedule: Decay = "constant", steps: int | None = None) -> None:
        super().__init__()
        self._set_decay(decay, schedule, steps)
        self.module = copy.deepcopy(_unwrap(model)).requires_grad_(False).eval()
        for tensor in [*self.module.parameters(), *self.module.buffers()]:
            if _is_half(tensor):  # in which a small step would round to nothing
                tensor.data = tensor.data.float()
        self._pairs = _pair_slots(self.module, model)

    @torch.no_grad()
    def update(self, done: float | None = None) -> None:
        for ours, theirs in _lerp_weights(self._pairs, 1 - self.current_decay(done)):
            _local(ours).copy_(_local(theirs))
        self.updates += 1

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.module(*_widen(args), **_widen(kwargs))

    def train(self, mode: bool = True) -> Self:
        return super().train(False)

    def get_extra_state(self) -> Tensor:
        return torch.tensor(self.updates)

    def set_extra_state(self, state: Tensor) -> None:
        self.updates = int(state)


class WeightEMA(_DecaySchedule):
    """`EMA` without a second module: inside `with ema.applied():` the model itself has the averaged weights."""

    def __init__(self, model: nn.Module, decay: float, schedule: Decay = "constant", steps: int | None = None) -> None:
        self._set_decay(decay, schedule, steps)
        self.model = _unwrap(model)
        self.averages: dict[str, Tensor] = {}
        self._seen: list[tuple[int, torch.Size]] = []
        self._pairs = self._add_new_weights()

    def update(self, done: float | None = None) -> None:
        if (seen := _identify_tensors(self.model)) != self._seen:  # a weight that is new begins its average now
            self._seen, self._pairs = seen, self._add_new_weights()
        with torch.set_grad_enabled(False):
            _lerp(self._pairs, 1 - self.current_decay(done))
        self.updates += 1

    @contextmanager
    def applied(self) -> Iterator[None]:
        """Enter it outside autocast, which keeps casts of the weights that it has seen."""
        slots = _trained_slots(self.model).values()
        backup = {slot: _local(getattr(*slot).detach()).to("cpu", copy=True) for slot in slots}
        for average, weight in self._averaged().values():
            average, weight = _local(average), _local(weight.detach())
            weight.copy_(torch.where(average.isnan(), weight, average))  # the average of a constant -inf is NaN
        try:
            yield
        finally:
            for (module, name), value in backup.items():
                tensor = _local(getattr(module, name).detach())
                tensor.copy_(value) if tensor.shape == value.shape else setattr(module, name, value.to(tensor.device))

    def state_dict(self) -> dict[str, Tensor]:
        """Has the keys that `EMA` has."""
        averages = {f"module.{name}": average for name, (average, _) in self._averaged().items()}
        return averages | {"_extra_state": torch.tensor(self.updates)}

    def load_state_dict(self, state: dict[str, Tensor]) -> None:
        self.updates, self._seen = int(state["_extra_state"]), []
        self._add_new_weights()
        for name, (average, _) in self._averaged().items():
            if (saved := state.get(f"module.{name}")) is not None and saved.shape == average.shape:
                average.copy_(saved)
            else:
                del self.averages[name]

    def _averaged(self) -> dict[str, tuple[Tensor, Tensor]]:
        """Returns each average with its weight, for the weights that the model has now."""
        weights = {name: getattr(*slot) for name, slot in _trained_slots(self.model).items() if name in self.averages}
        pairs = {name: (self.averages[name], weight) for name, weight in weights.items()}
        return {name: (average, weight) for name, (average, weight) in pairs.items() if average.shape == weight.shape}

    def _add_new_weights(self) -> list[tuple[Tensor, Tensor]]:
        known = self._averaged()
        for name, slot in _trained_slots(self.model).items():
            if name not in known and _is_averaged(name, tensor := getattr(*slot)):
                self.averages[name] = _widen(tensor.detach().clone())
        return list(self._averaged().values())


class FreezeParameters:
    """No gradients for these parameters inside the block. Each gets its own flag back afterwards."""

    def __init__(self, params: Iterable[Tensor]) -> None:
        self.params = list(params)
        self._flags: list[list[bool]] = []

    def __enter__(self) -> None:
        self._flags.append([parameter.requires_grad for parameter in self.params])
        for parameter in self.params:
            parameter.requires_grad_(False)

    def __exit__(self, *exception: object) -> None:
        for parameter, flag in zip(self.params, self._flags.pop(), strict=True):
            parameter.requires_grad_(flag)


def _lerp(pairs: list[tuple[Tensor, Tensor]], tau: float) -> None:
    if pairs:
        targets = [_local(ours) for ours, _ in pairs]
        sources = [_local(theirs if theirs.dtype == ours.dtype else theirs.to(ours)) for ours, theirs in pairs]
        torch._foreach_lerp_(targets, sources, tau)


def _lerp_weights(pairs: list[tuple[Slot, Slot]], tau: float) -> list[tuple[Tensor, Tensor]]:
    """Moves the tensors that are averaged, and returns the other pairs."""
    weights: list[tuple[Tensor, Tensor]] = []
    others: list[tuple[Tensor, Tensor]] = []
    for (module, name), source in pairs:
        ours = getattr(module, name)
        (weights if _is_averaged(name, ours) else others).append((ours, getattr(*source)))
    _lerp(weights, tau)
    return others


def _is_averaged(name: str, tensor: Tensor) -> bool:
    """Weights are, and a norm layer's statistics. The mean of other buffers, such as masks, would be useless."""
    is_weight = isinstance(tensor, nn.Parameter) or name.endswith(("running_mean", "running_var"))
    return is_weight and (tensor.is_floating_point() or tensor.is_complex())


def _slots(model: nn.Module) -> dict[str, Slot]:
    """Returns where each tensor of the model's `state_dict` lives. A tied one is there once."""
    slots = {}
    for path, _ in [*model.named_parameters(), *model.named_buffers()]:
        owner, _, name = path.rpartition(".")
        module = model.get_submodule(owner)
        if name not in module._non_persistent_buffers_set:
            slots[path.replace("_orig_mod.", "")] = module, name
    return slots


def _trained_slots(model: nn.Module) -> dict[str, Slot]:
    """Leaves out what `freeze_pretrained` has marked, which never moves."""
    slots = _slots(model).items()
    return {
        path: (module, name) for path, (module, name) in slots if name not in vars(module).get("frozen_pretrained", ())
    }


def _pair_slots(target: nn.Module, source: nn.Module) -> list[tuple[Slot, Slot]]:
    ours, theirs = _slots(_unwrap(target)), _slots(_unwrap(source))
    our_shapes, their_shapes = ({(path, getattr(*slots[path]).shape) for path in slots} for slots in (ours, theirs))
    if mismatched := our_shapes ^ their_shapes:
        raise ValueError(f"target and source differ in {', '.join(sorted({path for path, _ in mismatched}))}")
    return [(slot, theirs[path]) for path, slot in ours.items()]


def _identify_tensors(model: nn.Module) -> list[tuple[int, torch.Size]]:
    """Is ten times as quick as `parameters()`, so that each update can look for new weights."""
    modules: list[nn.Module | None] = [model]
    tensors: list[Tensor | None] = []
    for module in modules:
        if module is not None:
            modules += module._modules.values()
            tensors += module._parameters.values()
            tensors += module._buffers.values()
    return [(id(tensor), tensor.shape) for tensor in tensors if tensor is not None]


def _unwrap(model: nn.Module) -> nn.Module:
    """Returns the module inside the wrappers of DDP and torch.compile."""
    if isinstance(model, nn.parallel.DistributedDataParallel | nn.DataParallel):
        return _unwrap(model.module)
    return _unwrap(model.get_submodule("_orig_mod")) if hasattr(model, "_orig_mod") else model


def _local(tensor: Any) -> Tensor:
    """Under FSDP, returns this process's shard."""
    return tensor.to_local() if hasattr(tensor, "to_local") else tensor


def _is_half(value: object) -> bool:
    return isinstance(value, Tensor) and value.dtype in (torch.float16, torch.bfloat16)


def _widen(value: Any) -> Any:
    """Turns fp16 and bf16 into fp32, also inside lists, tuples and dicts."""
    if type(value) in (list, tuple):
        return type(value)(map(_widen, value))
    if type(value) is dict:
        return {key: _widen(item) for key, item in value.items()}
    return value.float() if _is_half(value) else value
