"""Reads what a task's `forward` and `evaluate` return, or says what is wrong with it."""

import io
import sys
from typing import Any

import torch
from torch import Tensor

from ..task import Collect, Mean, Task
from ..utils import UserError

TERM = "loss/"
Sums = dict[str, tuple[Any, Any]]  # each metric's total and count


def means_of(metrics: Any, task: Task) -> Sums:
    """The terms of a loss are under loss/NAME, and there is then no `loss`. Totals are at least float32."""
    if isinstance(metrics, dict) and "loss" in metrics:
        means = {name: value for name, value in metrics.items() if not isinstance(value, Collect)}
        if isinstance(means.get("loss"), dict):
            means = {TERM + name: term for name, term in means.pop("loss").items()} | means
        if all(isinstance(mean, Mean) and getattr(mean.total, "ndim", 0) == 0 for mean in means.values()):
            return {name: (_widened(total), count) for name, (total, count) in means.items()}
    raise UserError(f'{type(task).__name__}.forward must return {{"loss": Mean(total, count), ...}} of scalars')


def _widened(total: Any) -> Any:
    return total.float() if isinstance(total, Tensor) and total.dtype in (torch.float16, torch.bfloat16) else total


def terms_of(sums: Sums) -> Sums:
    """The loss itself, or else its terms."""
    return {"loss": sums["loss"]} if "loss" in sums else {name: sums[name] for name in sums if name.startswith(TERM)}


def add_to(sums: Sums, name: str, total: Any, count: Any) -> None:
    sums[name] = (sums[name][0] + total, sums[name][1] + count) if name in sums else (total, count)


def averages(sums: Sums) -> dict[str, float]:
    """Each mean, and first `loss`, which is the sum of its terms' means."""
    means = {name: total / count if count else float("nan") for name, (total, count) in sums.items()}
    filled = [means[name] for name, (_, count) in terms_of(sums).items() if count]
    return ({"loss": sum(filled) if filled else float("nan")} | means) if sums else {}


def as_result(name: str, value: Any, task: Task) -> float | str | bytes:
    """A value of `evaluate` as a number, text, or a PNG file's bytes."""
    if isinstance(value, str):
        return value
    png = io.BytesIO()
    if hasattr(value, "savefig"):
        value.savefig(png, format="png")
        if pyplot := sys.modules.get("matplotlib.pyplot"):  # which would keep every figure
            pyplot.close(getattr(value, "figure", value))
        return png.getvalue()
    if hasattr(value, "getbands"):  # a PIL image
        (value if value.mode in ("1", "L", "LA", "P", "RGB", "RGBA", "I;16") else value.convert("RGB")).save(png, "PNG")
        return png.getvalue()
    try:
        return float(value.detach() if isinstance(value, Tensor) else value)
    except (TypeError, ValueError, RuntimeError):
        raise UserError(
            f"{type(task).__name__}.evaluate: {name} must be one number, text, a PIL image or a matplotlib figure"
        ) from None
