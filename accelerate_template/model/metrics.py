"""Metrics as sums and counts, so that they add up exactly over micro-batches, ranks and steps."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor

from ..distributed.group import Number, all_gather_object, all_reduce_numbers, to_host
from ..errors import UserError

TERM = "loss/"  # the start of the name of a loss's term
NO_MEAN = float("nan")  # of no items. By its identity, the console tells it from a mean that is not finite
Sums = dict[str, tuple[Any, Any]]  # each metric's total and count, as tensors or numbers


class Mean(NamedTuple):
    """A metric as a sum and a count. The loop divides them when it has those of the whole batch."""

    total: Tensor
    count: Tensor | int  # type: ignore[assignment]

    @classmethod
    def of(cls, values: Tensor) -> "Mean":
        """Takes one value for each example, token or pixel."""
        if values.dtype == torch.bool:  # a sum would first convert them
            return cls(values.count_nonzero(), values.numel())
        is_narrow = values.element_size() < 4  # a sum in half precision overflows, or stops growing
        return cls(values.sum(dtype=torch.float32) if is_narrow else values.sum(), values.numel())


class Collect(NamedTuple):
    """A value of `forward` with a row for each example. `evaluate` gets the rows of the whole split."""

    values: Any


def sums_of(metrics: object, task: object) -> Sums:
    """Reads what `forward` returned. A loss with terms becomes loss/NAME. Totals are at least float32."""
    if not (isinstance(metrics, dict) and "loss" in metrics):
        _refuse_metrics(task)
    if isinstance(terms := metrics["loss"], dict):
        others = {name: value for name, value in metrics.items() if name != "loss"}
        metrics = {TERM + name: term for name, term in terms.items()} | others
    sums: Sums = {}
    for name, mean in metrics.items():
        if isinstance(mean, Mean) and getattr(mean.total, "ndim", 0) == 0:
            is_half = getattr(mean.total, "dtype", None) in (torch.float16, torch.bfloat16)
            sums[name] = mean.total.float() if is_half else mean.total, mean.count
        elif not isinstance(mean, Collect):
            _refuse_metrics(task)
    return sums


def _refuse_metrics(task: object) -> NoReturn:
    raise UserError(f'{type(task).__name__}.forward must return {{"loss": Mean(total, count), ...}} of scalars')


def loss_terms(sums: Sums) -> Sums:
    """Returns the loss itself, or else its terms."""
    return {"loss": sums["loss"]} if "loss" in sums else {name: sums[name] for name in sums if name.startswith(TERM)}


def add_to(sums: Sums, name: str, total: Number, count: Number) -> None:
    sums[name] = (sums[name][0] + total, sums[name][1] + count) if name in sums else (total, count)


def averages(sums: Sums) -> dict[str, float]:
    """Returns each mean, and first `loss`, which is the sum of its terms' means."""
    means = {name: total / count if count else NO_MEAN for name, (total, count) in sums.items()}
    if "loss" in sums or not sums:
        return {"loss": means["loss"], **means} if sums else {}
    filled = [means[name] for name, (_, count) in loss_terms(sums).items() if count]
    return {"loss": sum(filled) if filled else NO_MEAN, **means}


def flatten_sums(sums: Sums, names: Sequence[str]) -> list[Number]:
    return [number for name in names for number in sums.get(name, (0, 0))]


def unflatten_sums(numbers: Sequence[float], names: Sequence[str]) -> Sums:
    return dict(zip(names, zip(numbers[::2], numbers[1::2], strict=True), strict=True))


def sums_on_host(sums: Sums) -> Sums:
    return unflatten_sums(to_host(flatten_sums(sums, list(sums))), list(sums))


class SumsCodec:
    """Lays a rank's metrics out as numbers for an all-reduce, although a rank may lack some of them."""

    def __init__(self) -> None:
        self.names: list[str] = []  # that all ranks know of

    def encode(self, own: Sums) -> list[Number]:
        has_new_names = bool(own.keys() - self.names)
        return [has_new_names, *(name in own for name in self.names), *flatten_sums(own, self.names)]

    def decode(self, summed: list[float], own: Sums) -> Sums:
        """Returns the sums over all ranks. Collective in a step in which a metric first shows."""
        has_new_names, presence, numbers = summed[0], summed[1 : 1 + len(self.names)], summed[1 + len(self.names) :]
        if has_new_names:
            return self._learn_names(own)
        sums = unflatten_sums(numbers, self.names)
        return {name: sums[name] for name, is_present in zip(self.names, presence, strict=True) if is_present}

    def _learn_names(self, own: Sums) -> Sums:
        sums: Sums = {}
        for theirs in all_gather_object(sums_on_host(own)):
            for name, (total, count) in theirs.items():
                add_to(sums, name, total, count)
        self.names += [name for name in sums if name not in self.names]
        return sums


class AverageMeter:
    """A running mean. Tensors stay on their device, without their graph."""

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self.val: Any = 0.0
        self.sum: Any = 0.0
        self.count: Any = 0

    def update(self, val: Number, n: Number = 1) -> None:
        if isinstance(val, Tensor):
            val = val.detach().to(torch.promote_types(val.dtype, torch.float32))
        self.val, self.sum, self.count = val, self.sum + val * n, self.count + n

    @property
    def avg(self) -> Any:
        return self.sum / self.count if isinstance(self.count, Tensor) or self.count else 0.0

    def state_dict(self) -> dict[str, Any]:
        return {"val": self.val, "sum": self.sum, "count": self.count}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.val, self.sum, self.count = state["val"], state["sum"], state["count"]


def reduce_loss(losses: Mapping[str, Number], counts: Mapping[str, Number] | Number = 1) -> dict[str, float]:
    """Averages each mean over all ranks, weighted by its count, or by one count for all. Collective."""
    own: Sums = {}
    for key, mean in losses.items():
        count = counts.get(key, 1) if isinstance(counts, Mapping) else counts
        # The mean of nothing is NaN, and must not spoil the other ranks' means.
        if isinstance(mean, Tensor) or isinstance(count, Tensor):
            own[key] = torch.where(torch.as_tensor(count) > 0, mean * count, 0), count
        else:
            own[key] = mean * count if count else 0.0, count
    sums = unflatten_sums(all_reduce_numbers(flatten_sums(own, sorted(own))), sorted(own))
    return {key: total / count if count else math.nan for key, (total, count) in sums.items()}
