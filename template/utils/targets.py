"""Networks that trail another network."""

import copy
import math
from collections.abc import Iterable
from typing import Any, Literal, Self

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from .shards import local_part
from .weights import unwrap

# Where a tensor lives rather than the tensor itself, which `.to()` and FSDP replace.
Slot = tuple[dict[str, Any], str]


def soft_update(target: nn.Module, source: nn.Module, tau: float) -> None:
    """target <- (1 - tau) * target + tau * source, for parameters and buffers. Integer buffers are copied."""
    _blend(_pair(target, source), tau)


def _slots(model: nn.Module) -> dict[str, Slot]:
    model = unwrap(model)
    slots = {}
    for path, _ in [*model.named_parameters(), *model.named_buffers()]:
        owner, _, name = path.rpartition(".")
        module = model.get_submodule(owner)
        if name not in module._non_persistent_buffers_set:
            holder: dict[str, Any] = module._parameters if name in module._parameters else module._buffers
            slots[path.replace("_orig_mod.", "")] = (holder, name)
    return slots


def _pair(target: nn.Module, source: nn.Module) -> list[tuple[Slot, Slot]]:
    ours, theirs = _slots(target), _slots(source)
    shapes = [{(path, holder[name].shape) for path, (holder, name) in slots.items()} for slots in (ours, theirs)]
    if mismatched := shapes[0] ^ shapes[1]:
        raise ValueError(f"target and source differ in {', '.join(sorted({path for path, _ in mismatched}))}")
    return [(slot, theirs[path]) for path, slot in ours.items()]


@torch.no_grad()
def _blend(pairs: list[tuple[Slot, Slot]], tau: float) -> None:
    targets, sources = [], []
    for (ours, name), (theirs, their_name) in pairs:
        target, source = local_part(ours[name]), local_part(theirs[their_name])
        if target.is_floating_point() or target.is_complex():
            targets.append(target)
            sources.append(source if source.dtype == target.dtype else source.to(target.dtype))
        else:
            target.copy_(source)
    if targets:
        torch._foreach_lerp_(targets, sources, tau)


def _at_least_float32(tensor: Tensor) -> Tensor:
    return tensor.float() if tensor.dtype in (torch.float16, torch.bfloat16) else tensor


class EMA(nn.Module):
    """A frozen average of `model`, in `.module`. Call `update` once after each optimizer step.

    The decay is `constant`; or has a `warmup` that keeps it below (1 + k) / (10 + k) at update k; or rises to 1 on a
    `cosine` (Grill et al., 2020), over `steps` updates or by the fraction done that you pass to `update`.
    """

    def __init__(
        self,
        model: nn.Module,
        decay: float,
        schedule: Literal["constant", "warmup", "cosine"] = "constant",
        steps: int | None = None,
    ) -> None:
        super().__init__()
        if not 0 <= decay <= 1 or schedule not in ("constant", "warmup", "cosine"):
            raise ValueError("decay must be from 0 to 1, and schedule one of constant, warmup and cosine")
        self.decay, self.schedule, self.steps, self.updates = decay, schedule, steps, 0
        self.module = copy.deepcopy(unwrap(model))._apply(_at_least_float32).requires_grad_(False).eval()
        self._pairs = _pair(self.module, model)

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

    def update(self, done: float | None = None) -> None:
        _blend(self._pairs, 1 - self.current_decay(done))
        vars(self)["updates"] += 1  # nn.Module's own setattr is slow

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        args, kwargs = tree_map_only(Tensor, _at_least_float32, (args, kwargs))
        return self.module(*args, **kwargs)

    def train(self, mode: bool = True) -> Self:
        return super().train(False)

    def get_extra_state(self) -> Tensor:
        return torch.tensor(self.updates)

    def set_extra_state(self, state: Tensor) -> None:
        self.updates = int(state)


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
