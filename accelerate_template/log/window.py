"""Adds up the steps between two lines of the log."""

import math
import time
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ..distributed.fsdp import is_sharded, local_part, replica_count
from ..distributed.group import all_reduce_numbers, to_host
from ..errors import UserError
from ..model.metrics import AverageMeter, Sums, averages, loss_terms
from ..model.modules import plain_name
from ..step.optimizers import PhaseOptimizer
from .display import is_score
from .trackers import Row

GIB = 2**30


def phase_key(name: str, phase: str | None) -> str:
    return f"{name}/{phase}" if phase else name


class MetricWindow:
    """What has happened since the log's last line. Phases go by name, and a task without any has the name ""."""

    def __init__(self) -> None:
        self.launched, self.earlier_wall_seconds = time.monotonic(), 0.0
        self.latest: Row = {}  # the last value of each metric
        self.has_had_items = False
        self.skipped_steps = 0  # in which a phase was not finite, or had nothing to learn from
        self.means: dict[str, dict[str, AverageMeter]] = defaultdict(lambda: defaultdict(AverageMeter))
        self.norms: dict[str, dict[str, float]] = {}  # their `max`, its `step`, their `sum`, and what clipping `cut`
        self.updates: Row = {}  # numbers that are logged as the latest step had them
        self.earlier_items: float | None = 0.0  # of earlier launches; those up to format 3 did not count them
        self.left_out = 0  # bad examples
        self._items = 0.0
        self._totals = (0.0, 0.0, 0.0, 0.0)  # at the last line: seconds, examples, items, and the wait for data

    def start(self, seconds: float, examples: int) -> None:
        self._totals = (seconds, examples, 0.0, 0.0)

    def add(self, phase: str | None, sums: Sums, items: float, grad_norm: float, step: int) -> None:
        """Takes a phase of a step. One whose loss is not finite was skipped, and stays out of the means."""
        self._items += items
        self.has_had_items |= items > 0
        meters, counts = self.means[phase or ""], all(math.isfinite(total) for total, _ in loss_terms(sums).values())
        for name, (total, count) in sums.items():
            meters[name].update(*((total / count, count) if count and counts else (0.0, 0)))
        self.updates[phase_key("grad_norm", phase)] = grad_norm
        self.updates[phase_key("clip_threshold", phase)] = None
        if math.isfinite(grad_norm):
            norms = self.norms.setdefault(phase or "", {"max": -1.0, "step": 0, "sum": 0.0, "cut": 0.0})
            norms["sum"] += grad_norm
            if grad_norm > norms["max"]:
                norms["max"], norms["step"] = grad_norm, step

    def add_rates(self, optimizer: PhaseOptimizer) -> None:
        key = phase_key("lr", optimizer.phase)
        self.updates[key] = optimizer.lr
        for group, rate in optimizer.other_rates():
            self.updates[f"{key}/{group}"] = rate

    def add_clip(self, phase: str | None, grad_norm: float, threshold: float) -> None:
        self.updates[phase_key("clip_threshold", phase)] = threshold
        if math.isfinite(grad_norm) and (norms := self.norms.get(phase or "")):
            norms["cut"] += max(0.0, grad_norm - threshold)

    def add_layers(self, task: nn.Module, parameters: Sequence[Tensor]) -> None:
        """Collective under FSDP."""
        for layer, norms in layer_norms(task, parameters).items():
            self.updates |= {f"layers/{layer}/{name}": norm for name, norm in norms.items()}

    def take_row(self, seconds: float, examples: int, waited: float, logged: Sums | None = None) -> Row:
        """Returns the line's training metrics, and begins the next. `logged` is from the task's `log_metrics`."""
        row: Row = {}
        for phase, meters in self.means.items():
            means = averages({name: (meter.sum, meter.count) for name, meter in meters.items()})
            row |= {f"{phase_key('train', phase)}/{name}": mean for name, mean in means.items()}
        for name, (total, count) in (logged or {}).items():
            if f"train/{name}" in row:
                raise UserError(f"log_metrics and forward both give a metric named {name}: rename one")
            row[f"train/{name}"] = total / count
        before, self._totals = self._totals, (seconds, examples, self._items, waited)
        seconds, new_examples, items, waited = (now - then for now, then in zip(self._totals, before, strict=True))
        row |= {"speed/examples": new_examples / seconds, "speed/items": items / seconds}
        row["speed/data_wait"] = waited / seconds
        if torch.cuda.is_initialized():
            row["memory/peak_gib"] = torch.cuda.max_memory_allocated() / GIB
            row["memory/reserved_gib"] = torch.cuda.max_memory_reserved() / GIB
        row |= self.updates
        for phase, norms in self.norms.items():
            row[phase_key("grad_norm_max", phase)] = norms["max"]
            row[phase_key("grad_norm_max_step", phase)] = norms["step"]
            row[phase_key("clip_share", phase)] = norms["cut"] / (norms["sum"] or 1)
        self.means.clear()
        self.norms, self.updates = {}, {}
        return row

    @property
    def items(self) -> float | None:
        return None if self.earlier_items is None else self.earlier_items + self._items

    def totals(self, examples: int) -> Row:
        return {"examples": examples - self.left_out} | ({} if self.items is None else {"items": round(self.items)})

    def remember(self, row: Row) -> None:
        numbers = {key: value for key, value in row.items() if not isinstance(value, str | bytes)}
        if any(map(is_score, numbers)):  # no score of an earlier evaluation stays beside the new ones
            self.latest = {key: value for key, value in self.latest.items() if not is_score(key)}
        self.latest |= numbers

    @property
    def wall_seconds(self) -> float:
        return self.earlier_wall_seconds + time.monotonic() - self.launched

    def state_dict(self) -> dict[str, Any]:
        phases = {phase: {name: own[name].state_dict() for name in own} for phase, own in self.means.items()}
        kept = ("updates", "latest", "wall_seconds", "has_had_items", "norms", "skipped_steps", "items", "left_out")
        return {"phases": phases} | {name: getattr(self, name) for name in kept}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.latest, self.updates, self.norms = state["latest"], state["updates"], state["norms"]
        self.has_had_items, self.earlier_wall_seconds = state["has_had_items"], state["wall_seconds"]
        self.skipped_steps, self.earlier_items, self.left_out = (
            state["skipped_steps"],
            state["items"],
            state["left_out"],
        )
        for phase, meters in state["phases"].items():
            for name, meter in meters.items():
                self.means[phase][name].load_state_dict(meter)


@torch.no_grad()
def layer_norms(task: nn.Module, parameters: Sequence[Tensor]) -> dict[str, dict[str, float]]:
    """Returns the grad_norm and weight_norm of each module's own among these parameters. Collective under FSDP."""
    chosen = {id(parameter) for parameter in parameters if parameter.requires_grad}
    owners, squares = [], []
    for name, parameter in task.named_parameters():
        if id(parameter) in chosen:
            owners.append(plain_name(name).rpartition(".")[0])
            for tensor in (parameter.grad, parameter):
                values = torch.zeros(0) if tensor is None else local_part(tensor).to_dense()
                dtype = torch.promote_types(values.dtype, torch.float32)
                squares.append(torch.linalg.vector_norm(values, dtype=dtype).square())
    if is_sharded(first := next(task.parameters())):
        totals = [total / replica_count(first) for total in all_reduce_numbers(squares)]
    else:
        totals = to_host(squares)
    by_layer: dict[str, tuple[float, float]] = {}
    for owner, of_gradient, of_weight in zip(owners, totals[::2], totals[1::2], strict=True):
        so_far = by_layer.get(owner, (0.0, 0.0))
        by_layer[owner] = so_far[0] + of_gradient, so_far[1] + of_weight
    return {layer: {"grad_norm": sums[0] ** 0.5, "weight_norm": sums[1] ** 0.5} for layer, sums in by_layer.items()}
