"""Networks, and weights, that trail another network."""

import copy
import math
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any, Literal, Self

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from .frozen import frozen_tensors
from .shards import loaded, local_part, shard_like
from .weights import keeping, list_tensors, named_tensors, plain_name, saved_tensors, unwrap

Decay = Literal["constant", "warmup", "cosine"]
# Where a tensor lives rather than the tensor itself, which `.to()` and FSDP replace.
Slot = tuple[dict[str, Any], str]


@torch.no_grad()
def soft_update(target: nn.Module, source: nn.Module, tau: float) -> None:
    """target <- (1 - tau) * target + tau * source, for parameters and buffers. Integer buffers are copied."""
    for ours, theirs in _blend_weights(_pair(target, source), tau):
        if ours.is_floating_point() and ours.layout == torch.strided:  # a mask's -inf would become NaN
            theirs = torch.where(ours.isfinite() & theirs.isfinite(), ours.lerp(theirs.to(ours), tau), theirs)
        ours.copy_(theirs)


def _is_averaged(name: str, tensor: Tensor) -> bool:
    """Weights, and a norm layer's statistics. The mean of other buffers, such as masks or unit vectors, is useless."""
    is_weight = isinstance(tensor, nn.Parameter) or name.endswith(("running_mean", "running_var"))
    return is_weight and (tensor.is_floating_point() or tensor.is_complex())


def _slots(model: nn.Module) -> dict[str, Slot]:
    model = unwrap(model)
    slots = {}
    for path, _ in [*model.named_parameters(), *model.named_buffers()]:
        owner, _, name = path.rpartition(".")
        module = model.get_submodule(owner)
        if name not in module._non_persistent_buffers_set:
            holder: dict[str, Any] = module._parameters if name in module._parameters else module._buffers
            slots[plain_name(path)] = (holder, name)
    return slots


def _pair(target: nn.Module, source: nn.Module) -> list[tuple[Slot, Slot]]:
    ours, theirs = _slots(target), _slots(source)
    shapes = [{(path, holder[name].shape) for path, (holder, name) in slots.items()} for slots in (ours, theirs)]
    if mismatched := shapes[0] ^ shapes[1]:
        raise ValueError(f"target and source differ in {', '.join(sorted({path for path, _ in mismatched}))}")
    return [(slot, theirs[path]) for path, slot in ours.items()]


def _blend_weights(pairs: list[tuple[Slot, Slot]], tau: float) -> list[tuple[Tensor, Tensor]]:
    """Returns the other pairs of tensors."""
    weights: list[tuple[Tensor, Tensor]] = []
    others: list[tuple[Tensor, Tensor]] = []
    for (ours, name), (theirs, their_name) in pairs:
        (weights if _is_averaged(name, ours[name]) else others).append((ours[name], theirs[their_name]))
    _blend(weights, tau)
    return others


def _blend(pairs: list[tuple[Tensor, Tensor]], tau: float) -> None:
    if pairs:
        targets = [local_part(target) for target, _ in pairs]
        sources = [
            local_part(source if source.dtype == target.dtype else source.to(target)) for target, source in pairs
        ]
        torch._foreach_lerp_(targets, sources, tau)


def _at_least_float32(tensor: Tensor) -> Tensor:
    return tensor.float() if tensor.dtype in (torch.float16, torch.bfloat16) else tensor


class _Decaying:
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


class EMA(_Decaying, nn.Module):
    """A frozen average of `model`, in `.module`. Call `update` once after each optimizer step.

    The decay is `constant`; or has a `warmup` that keeps it below (1 + k) / (10 + k) at update k; or rises to 1 on a
    `cosine` (Grill et al., 2020), over `steps` updates or by the fraction done that you pass to `update`.
    """

    def __init__(self, model: nn.Module, decay: float, schedule: Decay = "constant", steps: int | None = None) -> None:
        super().__init__()
        self._set_decay(decay, schedule, steps)
        self.module = copy.deepcopy(unwrap(model))._apply(_at_least_float32).requires_grad_(False).eval()
        self._pairs = _pair(self.module, model)

    @torch.no_grad()
    def update(self, done: float | None = None) -> None:
        for ours, theirs in _blend_weights(self._pairs, 1 - self.current_decay(done)):
            local_part(ours).copy_(local_part(theirs))
        self.updates += 1

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        args, kwargs = tree_map_only(Tensor, _at_least_float32, (args, kwargs))
        return self.module(*args, **kwargs)

    def train(self, mode: bool = True) -> Self:
        return super().train(False)

    def get_extra_state(self) -> Tensor:
        return torch.tensor(self.updates)

    def set_extra_state(self, state: Tensor) -> None:
        self.updates = int(state)


class WeightEMA(_Decaying):
    """`EMA` without a second module: inside `with ema.applied():` the model itself has the averaged weights."""

    reads_lazily = True  # `load_state_dict` takes `Stored` tensors

    def __init__(self, model: nn.Module, decay: float, schedule: Decay = "constant", steps: int | None = None) -> None:
        self._set_decay(decay, schedule, steps)
        self.model = unwrap(model)
        self._averages: dict[str, Tensor] = {}
        self._layout: list[tuple[int, torch.Size]] = []
        self._found = self._pairs(begin_new=True)

    def _pairs(self, begin_new: bool = False) -> dict[str, tuple[Tensor, Tensor]]:
        """The model as it is now. A weight that is new begins its average in its first update."""
        pairs, frozen = {}, frozen_tensors(self.model)
        for name, tensor in named_tensors(self.model).items():
            is_known = name in self._averages and self._averages[name].shape == tensor.shape
            if not is_known and begin_new and _is_averaged(name, tensor) and name not in frozen:
                self._averages[name], is_known = _at_least_float32(tensor.detach().clone()), True
            if is_known:
                pairs[name] = self._averages[name], tensor
        return pairs

    @torch.no_grad()
    def update(self, done: float | None = None) -> None:
        tensors = list_tensors(self.model, "_parameters", "_buffers")
        if (layout := [(id(each), each.shape) for each in tensors]) != self._layout:
            self._layout, self._found = layout, self._pairs(begin_new=True)
        _blend(list(self._found.values()), 1 - self.current_decay(done))
        self.updates += 1

    @contextmanager
    def applied(self) -> Iterator[None]:
        """Enter it outside autocast, which keeps casts of the weights that it has seen."""
        with keeping(self.model, saved_tensors(self.model)):
            for average, tensor in self._pairs().values():
                apply_average(local_part(average), local_part(tensor.detach()))
            yield

    def state_dict(self) -> dict[str, Any]:
        """Under the keys that `EMA` has."""
        averages = {f"module.{plain_name(name)}": average for name, (average, _) in self._pairs().items()}
        return averages | {"_extra_state": torch.tensor(self.updates)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.updates = int(loaded(state["_extra_state"]))
        for name, (average, _) in self._pairs(begin_new=True).items():
            saved = state.get(f"module.{plain_name(name)}")
            if saved is not None and saved.shape == average.shape:
                average.copy_(shard_like(saved, average))
            else:
                del self._averages[name]
        self._layout = []


def apply_average(average: Tensor, weight: Tensor) -> None:
    weight.copy_(torch.where(average.isnan(), weight, average))  # the average of a constant -inf is NaN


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
