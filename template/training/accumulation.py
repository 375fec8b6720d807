"""Turns the backward passes of all micro-batches and processes into the gradient of the global batch's mean loss."""

import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from accelerate import Accelerator
from torch import Tensor

from ..data.loader import Batch
from ..task import Task, overrides
from ..utils import UserError, warn
from ..utils.gathering import micro_batch
from ..utils.gradients import local_gradients
from ..utils.processes import sum_over_processes
from ..utils.seeds import derive_seed, reseed
from ..utils.shards import replicas_of
from ..utils.weights import list_tensors
from .exchange import Exchange
from .guard import Guard
from .phases import OptimizerGroup
from .replicas import Buffers
from .results import TERM, Sums, add_to, means_of, terms_of
from .sharding import is_fsdp, reshard


class Outcome(NamedTuple):
    """What a phase of a step found, the same on every process."""

    sums: Sums  # empty if the phase was skipped
    items: float  # what the loss is a mean of, such as tokens
    grad_norm: float
    usable: bool  # there was something to learn from, and all is finite
    news: list[float]


class Accumulator:
    def __init__(self, task: Task, accelerator: Accelerator, seed: int, max_bad_steps: int) -> None:
        self.task, self.seed, self.sharded = task, seed, is_fsdp(task)
        self.rank, self.world_size = accelerator.process_index, accelerator.num_processes
        self.device = accelerator.device
        self.guard = Guard(accelerator.mixed_precision == "fp16", max_bad_steps)
        self.buffers = Buffers(task)
        self.exchange = Exchange(self.device, replicas_of(next(task.parameters())) if self.sharded else None)
        self.count_exchange = Exchange(self.device, None)
        self.first_parameters = len(list_tensors(task, "_parameters"))
        self.batch: Any = None
        self.has_warned = False

    def micro_batches(self, batch: Batch, optimizer: OptimizerGroup) -> Iterator[Any]:
        """This process's. They run under a seed of their own, and what follows under one that all processes share."""
        is_first_phase = batch is not self.batch
        self.batch, self.optimizer = batch, optimizer
        self.sums: Sums = {}
        if is_first_phase:
            self._count_terms()
        self.buffers.share_and_remember()
        self._seed("step", self.rank)
        try:
            with optimizer.alone():
                for index, part in enumerate(batch.parts):
                    self.declared = self.part_counts[index]
                    micro_batch.begin(part.is_filler)
                    yield part.data
        finally:
            micro_batch.begin()
        self._seed("update")

    def loss(self, metrics: Any) -> Tensor:
        """Notes the metrics, and returns the loss as a sum over the micro-batch's items."""
        means = means_of(metrics, self.task) if metrics != {} else {}  # nothing at all skips the phase
        loss: Any = 0.0
        for name, (total, count) in means.items():
            is_term = name.startswith(TERM) and "loss" not in means
            if is_term and not overrides(self.task, "count_items"):
                raise UserError("a loss with terms needs count_items(batch), which gives each one's count beforehand")
            if micro_batch.was_gathered:  # all processes have this value, and it must count once
                share = self.declared.get(name, 0) / (count + (count == 0)) if is_term else 1 / micro_batch.copies
                total, count = total * share, count * share
            if is_term:
                loss = loss + total * (self.batch.size / (self.counts.get(name) or 1))
            elif name == "loss":
                loss = total
            if not micro_batch.is_filler:
                add_to(self.sums, name, total.detach() if _has_graph(total) else total, count)
        self._check(means, loss)
        if not _has_graph(loss):  # a micro-batch may have nothing in it
            loss = torch.zeros((), device=self.device, requires_grad=True)
        self.dtype = loss.dtype
        return loss

    @property
    def weight(self) -> Tensor:
        """For `backward`: an example's share of the global batch, times fp16's loss scale."""
        share = self.guard.loss_scale / self.batch.size * (self.world_size if self.sharded else 1)  # FSDP averages
        return _constant(0.0 if micro_batch.is_filler else share, self.dtype, self.device)

    def finish(self, news: Sequence[float]) -> Outcome:
        """Leaves the global batch's gradient in the parameters. `news` is summed in the same collective."""
        if self.sharded:
            reshard(self.task)
            if len(list_tensors(self.task, "_parameters")) > self.first_parameters:
                raise UserError("a parameter was added during training, which FSDP cannot shard: add it in build_model")
        self.optimizer.look_again()
        parameters = [each for each in self.optimizer.parameters() if each.requires_grad]
        if self.optimizer.phase and not sum_over_processes([bool(self.sums)])[0]:
            parameters = []  # a skipped phase sends no gradients
        checksums = {"read different training examples": self.batch.checksum}
        checksums["have buffers of different sizes"] = self.buffers.size() if self.world_size > 1 else 0
        sums, norm, agreed = self.exchange(parameters, self.sums, news, checksums)
        if not sums:
            return Outcome(sums, 0, 0.0, False, agreed)
        terms = terms_of(sums)
        loss, items = (sum(each) for each in zip(*terms.values(), strict=True))
        if "loss" not in terms:
            self._require_declared_counts(terms)

        # Only now is it known how many items, such as unmasked tokens, a plain loss is a mean of.
        factor = (self.batch.size / (items or 1) if "loss" in terms else 1) / self.guard.loss_scale
        finite = math.isfinite(loss) and math.isfinite(norm * factor)
        if not finite:
            self.buffers.roll_back()
        elif factor != 1 and norm:
            torch._foreach_mul_(local_gradients(parameters), factor)
        if items and not norm and all(each.grad is None for each in parameters):
            whose = f"of the phase {self.optimizer.phase}" if self.optimizer.phase else "that is trainable"
            raise UserError(f"the loss does not depend on any parameter {whose}: is it detached, or are all frozen?")
        self.guard.keep_score(finite, math.isfinite(loss), self.task.run_info.step, self.optimizer.phase)
        return Outcome(sums, items, norm * factor, finite and items > 0, agreed)

    def _seed(self, kind: str, *parts: int) -> None:
        """Seeds follow from the step, so no generator's state is stored."""
        phase = [self.optimizer.phase] if self.optimizer.phase else []
        reseed(derive_seed(self.seed, kind, self.task.run_info.step, *parts, *phase), self.device)

    def _count_terms(self) -> None:
        """Terms have different counts, so these must be known before the first backward pass."""
        self.part_counts: list[dict[str, Any]] = [{} for _ in self.batch.parts]
        if not overrides(self.task, "count_items"):
            return
        for part, counts in zip(self.batch.parts, self.part_counts, strict=True):
            micro_batch.begin(part.is_filler)
            for name, count in self.task.count_items(part.data).items():
                counts[TERM + name] = 0 if part.is_filler else count
        own: Sums = {}
        for name, count in itertools.chain(*(counts.items() for counts in self.part_counts)):
            add_to(own, name, 0, count)
        self.counts = {name: count for name, (_, count) in self.count_exchange([], own, [], {})[0].items()}

    def _require_declared_counts(self, terms: Sums) -> None:
        for name, (_, count) in terms.items():
            if not math.isclose(count, declared := self.counts.get(name, 0), rel_tol=1e-4):
                raise UserError(f"count_items gave {declared:g} for {name}, but forward counted {count:g}")

    def _check(self, means: Sums, loss: Any) -> None:
        if self.sharded and means and not _has_graph(loss):
            raise UserError("under FSDP every micro-batch must run the model, but this loss does not depend on it")
        if micro_batch.was_gathered and len(self.batch.parts) > 1 and not self.has_warned:
            self.has_warned = True
            warn(
                "`gather` sees one micro-batch of each process, not the whole batch, so train.micro_batch_size "
                "changes this loss. Leave it unset, and add processes if memory runs out."
            )

    def state_dict(self) -> dict[str, Any]:
        return self.guard.state_dict() | {"names": self.exchange.names}  # their places change how sums round

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.guard.load_state_dict(state)
        self.exchange.names = state.get("names", [])


def _has_graph(value: Any) -> bool:
    return getattr(value, "requires_grad", False)


@functools.lru_cache(8)
def _constant(value: float, dtype: torch.dtype, device: torch.device) -> Tensor:
    return torch.full((), value, dtype=dtype, device=device)
