"""Values that are a function of how far training has come."""

import math
from collections.abc import Callable, Sequence
from fractions import Fraction
from typing import Any, Protocol

import torch

Adjust = Callable[[float], None]


class HasGroups(Protocol):
    @property
    def param_groups(self) -> list[dict[str, Any]]: ...


def cosine_lr(
    optimizer: HasGroups, base_lrs: float | Sequence[float], warmup_length: float, steps: float, floor: float = 0.0
) -> Adjust:
    """Returns `adjust(step)`: a linear warmup, then half a cosine down to `floor`, a share of the base rate."""

    def decay(step: float) -> float:
        return (1 + math.cos(math.pi * _share(step, warmup_length, steps))) / 2

    return _schedule(optimizer, base_lrs, warmup_length, decay, floor)


def wsd_lr(
    optimizer: HasGroups,
    base_lrs: float | Sequence[float],
    warmup_length: float,
    steps: float,
    decay_length: float,
    floor: float = 0.0,
) -> Adjust:
    """Warmup, stable, decay: like `cosine_lr`, but flat until a straight fall over the last `decay_length` steps."""
    start = max(warmup_length, steps - decay_length)
    return _schedule(optimizer, base_lrs, warmup_length, lambda step: 1 - _share(step, start, steps), floor)


def _share(step: float, start: float, end: float) -> float:
    return 1.0 if step >= end else 0.0 if step <= start else (step - start) / (end - start)


def _schedule(
    optimizer: HasGroups, base_lrs: Any, warmup: float, decay: Callable[[float], float], floor: float
) -> Adjust:
    groups = len(optimizer.param_groups)
    rates = torch.as_tensor(base_lrs, dtype=torch.float64).tolist()
    rates = rates if isinstance(rates, list) else [rates] * groups
    if len(rates) != groups:
        raise ValueError(f"got {len(rates)} base rates for {groups} parameter groups")

    def adjust(step: float) -> None:
        factor = min(1.0, (step + 1) / warmup) if step < warmup else floor + (1 - floor) * decay(step)
        for group, rate in zip(optimizer.param_groups, rates, strict=True):
            group["lr"] = float(rate * factor)

    return adjust


class LerpFloat:
    """Called with the fraction done: the line from `start` to `end`, rounded down to a multiple of `precision`."""

    def __init__(self, start: float, end: float, precision: float) -> None:
        if precision <= 0:
            raise ValueError(f"precision must be above 0, not {precision}")
        self.start, self.end, self.precision = start, end, precision
        self._unit = Fraction(str(precision))

    def __call__(self, fraction: float) -> float:
        value = self.start + (self.end - self.start) * min(max(fraction, 0.0), 1.0)
        units = math.floor(round(value / self.precision, 9))  # 0.3 / 0.1 is a hair below 3
        return units * self.precision if isinstance(self.precision, int) else float(units * self._unit)


class LerpTensor:
    """`LerpFloat` in one tensor that is changed in place, so that compiled code does not recompile."""

    def __init__(self, start: float, end: float, precision: float, device: torch.device | str | None = None) -> None:
        self._lerp = LerpFloat(start, end, precision)
        self._value = self._lerp(0)
        dtype = torch.int32 if isinstance(precision, int) else torch.float32
        self.tensor = torch.tensor(self._value, dtype=dtype, device=device)

    def __call__(self, fraction: float) -> torch.Tensor:
        if (value := self._lerp(fraction)) != self._value:
            self._value = value
            self.tensor.fill_(value)
        return self.tensor
