"""Turns the backward passes of all micro-batches and ranks into the gradient of the global batch's mean loss.

A micro-batch's *summed* loss goes backward with the weight 1 / batch size. How many items, such as unmasked tokens,
the loss is a mean of is known only after the step's one all-reduce, and the gradient is corrected for that then.
Whatever was in `.grad` before is set aside meanwhile, and added back.
"""

import functools
import math
import re
from collections.abc import Generator, Sequence
from contextlib import nullcontext
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor

from ..console import warn
from ..data.batch import Batch
from ..data.datasets import USE_SHARES
from ..data.seeds import Seed, derive_seed, reseed
from ..distributed.accelerator import read_layout
from ..distributed.fsdp import is_fsdp, require_reduced_gradients, reshard
from ..distributed.group import ForwardPass, Number, all_reduce_numbers, current_forward, to_host
from ..errors import RunError, UserError
from ..model.buffers import Buffers
from ..model.ddp import Overlap, OverlappedSum, graph_of, is_nested, sum_gradients
from ..model.grad import Gradients, add_gradients, gradient_stamp, local_gradients, total_norm
from ..model.metrics import TERM, Sums, SumsCodec, add_to, flatten_sums, loss_terms, sums_of, unflatten_sums
from ..model.modules import list_tensors
from ..task import Task, overrides
from .loss import Loss, weighed_backward
from .non_finite import NonFiniteGuard
from .optimizers import PhaseOptimizer

if TYPE_CHECKING:
    from accelerate import Accelerator

MODULUS = 4093  # checksums this small add up exactly in float32
SPREAD = " spread"  # the end of the name of a sum that is no metric
STRAY_GRADIENT = (
    "a gradient changed inside the loop over micro-batches, and not by the loss of run.loss, so it would depend on how "
    "the batch is split. Add a penalty to the loss, or change the gradients after the loop"
)


class StepResult(NamedTuple):
    """What a phase of a step found, the same on every rank."""

    sums: Sums  # empty if the phase was skipped
    items: float  # what the loss is a mean of, such as tokens
    grad_norm: float
    usable: bool  # there was something to learn from, and all is finite
    flags: list[float]


class GradientAccumulator:
    """For each phase of a step: `micro_batches`; for each of them `mean_loss` and its `backward`; `all_reduce`."""

    def __init__(self, task: Task, accelerator: "Accelerator", optimizers: Sequence[PhaseOptimizer]) -> None:
        config = task.config
        self.task, self.seed = task, config.seed
        self.rank, self.world_size = accelerator.process_index, accelerator.num_processes
        self.device, self.layout, self.sharded = accelerator.device, read_layout(config.distributed), is_fsdp(task)
        self.overlap = Overlap(config.distributed.overlap, task, self.device, self.layout.reduce_dtype)
        owned = [id(parameter) for optimizer in optimizers for parameter in optimizer.parameters()]
        if len(set(owned)) < len(owned):  # each phase's DDP would count the other's use of it
            self.overlap.obstacle = "phases share a parameter"
        self.guard = NonFiniteGuard(accelerator.mixed_precision == "fp16", config.train.max_bad_steps)
        self.buffers = Buffers(task)
        self.seeds_by_rank = False  # as runs do that began before format 4
        self._codec, self._count_codec = SumsCodec(), SumsCodec()
        self._parameter_count = len(list_tensors(task, "parameters"))
        self._has_terms = overrides(task, "count_items")
        self._has_warned = self.has_gathered = self.was_halved = False
        # Of the pass that is under way:
        self.batch = Batch([], 0)
        self.optimizer: PhaseOptimizer
        self._passes: dict[str | None, int] = {}  # over this batch, by phase
        self._set_aside: Gradients = []
        self._stamp, self._has_strays = 0, False  # of the gradients as we last left them; whether they were not so
        self._norm = 0.0
        self._sums: Sums = {}
        self._term_counts: dict[str, float] = {}  # over the global batch
        self._own_term_counts: list[dict[str, Number]] = []  # by micro-batch
        self._overlapped: OverlappedSum | None = None
        self._obstacle = ""  # to the overlap, found in the first step
        # Of the micro-batch:
        self._index = self._loss_calls = self._backward_calls = 0
        self._forward = ForwardPass()
        self._summed_loss = self._mean_loss = self._no_loss = torch.zeros(())
        self._loss_count: Number = 0

    def micro_batches(self, batch: Batch, optimizer: PhaseOptimizer) -> Generator[Any, None, None]:
        """Gives this rank's. Each runs under the seed of its place, and what follows under a shared one. Collective."""
        is_first_pass = batch is not self.batch
        self.batch, self.optimizer, self._sums = batch, optimizer, {}
        if is_first_pass:
            self._passes = {}
        if is_first_pass and self._has_terms:
            self._count_terms()
        self._passes[optimizer.phase] = self._passes.get(optimizer.phase, 0) + 1
        self._set_aside, self._stamp, self._has_strays = optimizer.begin_pass(), 0, False
        self.buffers.back_up()
        frozen = optimizer.freeze_other_phases()
        self._overlapped = self._choose_sum()
        update_seed = self._seed_for(Seed.UPDATE)
        weighed_backward.set(self.backward)
        try:
            for index, part in enumerate(batch.parts):
                self._index, self._loss_calls, self._backward_calls = index, 0, 0
                self._forward = ForwardPass(part.is_padding)
                current_forward.set(self._forward)
                if self._defers_replica_sum:
                    self.task.set_requires_all_reduce(self._is_last_micro_batch)  # type: ignore[operator]
                if not (self.seeds_by_rank and index):
                    reseed(self._seed_for(Seed.FORWARD, self.rank if self.seeds_by_rank else part.offset), self.device)
                with self.buffers.unchanged() if part.is_padding else nullcontext():
                    yield part.data
                if not self._backward_calls:
                    raise UserError("each micro-batch needs `loss = run.loss(metrics)`, and then `loss.backward()`")
            self._look_for_strays()
        finally:
            self.has_gathered |= self._forward.was_gathered
            current_forward.set(None)
            weighed_backward.set(None)
            for parameter in frozen:
                parameter.requires_grad_(True)
        reseed(update_seed, self.device)

    def mean_loss(self, metrics: object) -> Loss:
        """Notes the metrics, and returns the micro-batch's mean loss, as a hand-written loop has it.

        The micro-batch's first call gives its weight. The metrics of further ones are logged as call_2/NAME and so on.
        """
        sums = sums_of(metrics, self.task) if metrics != {} else {}  # nothing at all skips the phase
        self._loss_calls += 1
        prefix = f"call_{self._loss_calls}/" if self._loss_calls > 1 else ""
        loss: Any = 0.0
        loss_count: Number = 0
        for name, (total, count) in sums.items():
            is_term = name.startswith(TERM) and "loss" not in sums
            if is_term and not self._has_terms:
                raise UserError("a loss with terms needs count_items(batch), which gives each one's count beforehand")
            if self._forward.was_gathered:  # all ranks have this value, and it must count once
                share = self._own_share_of_term(name, count) if is_term else 1 / self._forward.copies
                total, count = total * share, count * share
            if is_term:
                loss = loss + total * (self.batch.size / (self._term_counts.get(name) or 1))
                loss_count = len(self.batch.parts[self._index].places or [0])
            elif name == "loss":
                loss, loss_count = total, count
            if not self._forward.is_padding:
                add_to(self._sums, prefix + name, total.detach() if _has_graph(total) else total, count)
        self._check_loss(sums, loss)
        if not _has_graph(loss):  # a micro-batch may have nothing in it
            loss = torch.zeros((), device=self.device, requires_grad=True) + loss
        mean: Any = loss / _at_least_one(loss_count)
        if not prefix:
            self._summed_loss, self._mean_loss, self._loss_count = loss, mean, loss_count
        elif not self._forward.is_padding:
            add_to(self._sums, prefix + SPREAD, loss_count / _at_least_one(self._loss_count) * loss_count, loss_count)
        mean.__class__ = Loss  # `as_subclass` would cost one more operation
        return mean

    def backward(self, loss: Loss, gradient: Tensor | None, **options: Any) -> None:
        """Sends the summed loss backward, weighed by an example's share of the global batch and fp16's loss scale."""
        self._look_for_strays()
        share = self.guard.loss_scale / self.batch.size * (self.world_size if self.sharded else 1)  # FSDP averages
        weight = _constant(0.0 if self._forward.is_padding else share, self._summed_loss.dtype, self.device)
        is_unedited = loss is self._mean_loss and gradient is None and not loss.was_changed_in_place()
        if is_unedited:  # the division and the count would cancel, but for their rounding
            root = self._summed_loss
        else:
            root = loss.as_plain()
            weight = (weight * self._loss_count * (1 if gradient is None else gradient)).to(root.dtype).detach()
        self._backward_calls += 1
        self.optimizer.has_partial_gradients = True
        if self._is_first_step and not self._obstacle:
            if is_nested(graph_of(root)):
                self._obstacle = "the model has a reentrant checkpoint"
            elif self._backward_calls > 1:
                self._obstacle = "a micro-batch has several backward passes"
        if not (self._overlapped and self._is_last_micro_batch):
            root.backward(weight, **options)
        elif self._backward_calls == 1:
            self._overlapped.backward(root, weight, **options)
        else:
            self._overlapped.backward_again(root, weight, **options)
        self._stamp = gradient_stamp(self.optimizer.parameters(), self.sharded)

    def _look_for_strays(self) -> None:
        """Such a gradient is right as it is only in a batch that is not split, and needs no correction."""
        if self._stamp != gradient_stamp(self.optimizer.parameters(), self.sharded):
            self._has_strays = True
            if self.world_size > 1 or len(self.batch.parts) > 1:
                raise UserError(STRAY_GRADIENT)

    def all_reduce(self, flags: Sequence[float]) -> StepResult:
        """Leaves the global batch's gradient in the parameters, and sums `flags` in the same message. Collective."""
        self._summed_loss = self._mean_loss = self._no_loss  # frees the graph
        self.optimizer.is_accumulating = self.optimizer.has_partial_gradients = False
        self.optimizer.has_usable_gradients = False
        if self.sharded:
            self._finish_fsdp_pass()
        self.optimizer.refresh()
        parameters = [parameter for parameter in self.optimizer.parameters() if parameter.requires_grad]
        if self._is_first_step:
            is_sparse = any(weight.grad is not None and weight.grad.is_sparse for weight in parameters)
            self.overlap.agree_on("a gradient is sparse" if is_sparse else self._obstacle)
        if self.optimizer.phase and not all_reduce_numbers([bool(self._sums)])[0]:
            parameters = []  # a skipped phase sends no gradients
        sums, norm, flags = (
            self._sum_over_ranks(parameters, flags) if self.world_size > 1 else self._read(parameters, flags)
        )
        if not sums:
            self._add_back(0.0)
            self.buffers.broadcast()
            self.optimizer.has_usable_gradients = self.optimizer.has_unused_gradients
            return StepResult(sums, 0, self._norm, self.optimizer.has_usable_gradients, flags)

        terms = loss_terms(sums)
        loss, items = map(sum, zip(*terms.values(), strict=True))
        if "loss" not in terms:
            self._require_declared_counts(sums)
        if f"call_2/{SPREAD}" in sums:
            _require_like_counts(sums, items if "loss" in terms else self.batch.size)
        items_per_example = (items or 1) / self.batch.size
        factor = (self.batch.size / (items or 1) if "loss" in terms else 1) / self.guard.loss_scale
        if self._has_strays and factor != 1:
            raise UserError(STRAY_GRADIENT)
        if items and not norm and all(parameter.grad is None for parameter in parameters):
            whose = f"of the phase {self.optimizer.phase}" if self.optimizer.phase else "that is trainable"
            raise UserError(f"the loss does not depend on any parameter {whose}: is it detached, or are all frozen?")
        if factor != 1 and norm:
            torch._foreach_mul_(local_gradients(parameters), factor)
        self._add_back(norm * factor)
        finite = math.isfinite(loss) and math.isfinite(self._norm)
        if finite:
            self.buffers.broadcast()
        else:
            self.buffers.roll_back()
        step, phase = self.task.run_info.step, self.optimizer.phase
        self.guard.update(finite, math.isfinite(loss), step, phase, items_per_example if "loss" in terms else 1)
        self.optimizer.has_usable_gradients = finite and (items > 0 or self.optimizer.has_unused_gradients)
        return StepResult(sums, items, self._norm, self.optimizer.has_usable_gradients, flags)

    def _add_back(self, norm_of_the_pass: float) -> None:
        if self._set_aside:
            add_gradients(self._set_aside)
        self._norm = self._measure_norm() if self._set_aside else norm_of_the_pass
        self._set_aside = []
        self._stamp = gradient_stamp(self.optimizer.parameters(), self.sharded)

    def norm_to_clip(self) -> float:
        """Until the update, it also counts what train.py has done to the gradients since the pass."""
        if self._passes and not self.optimizer.has_stepped and not self.optimizer.is_accumulating:
            stamp = gradient_stamp(self.optimizer.parameters(), self.sharded)
            self._norm, self._stamp = self._norm if stamp == self._stamp else self._measure_norm(), stamp
        return self._norm

    @property
    def last_norm(self) -> float:
        return self._norm

    def _measure_norm(self) -> float:
        """Collective under FSDP."""
        norm = total_norm(local_gradients(self.optimizer.parameters()))
        return math.sqrt(all_reduce_numbers([norm.square()])[0] / self.layout.replicas) if self.sharded else norm.item()

    def _read(self, parameters: list[Tensor], flags: Sequence[float]) -> tuple[Sums, float, list[float]]:
        """On one process there is nothing to sum. Returns the metrics, the norm and the flags, in one read."""
        names, gradients = list(self._sums), local_gradients(parameters)
        numbers = to_host([*flatten_sums(self._sums, names), *(torch._foreach_norm(gradients) if gradients else [])])
        metrics, norms = numbers[: 2 * len(names)], numbers[2 * len(names) :]
        return unflatten_sums(metrics, names), math.hypot(*norms), list(flags)

    def _sum_over_ranks(self, parameters: list[Tensor], flags: Sequence[float]) -> tuple[Sums, float, list[float]]:
        step = self.task.run_info.step + 1
        checksums = {
            f"read different training examples in step {step}. {USE_SHARES}": self.batch.checksum % MODULUS,
            "have buffers of different sizes, but these must be the same on all": self.buffers.size() % MODULUS,
        }
        own = [*flags, *checksums.values(), *self._codec.encode(self._sums)]
        if self.sharded:  # FSDP has summed the gradients, and each rank has a part of them
            *summed, squares = all_reduce_numbers([*own, total_norm(local_gradients(parameters)).square()])
            norm = math.sqrt(squares / self.layout.replicas)
        elif self._overlapped:
            summed, norm = self._overlapped.finish(parameters, own)
        else:
            summed, norm = sum_gradients(parameters, [], own, self.device, self.layout.reduce_dtype)

        end_of_flags, end_of_checksums = len(flags), len(flags) + len(checksums)
        for (fault, checksum), total in zip(checksums.items(), summed[end_of_flags:end_of_checksums], strict=True):
            if total != checksum * self.world_size:
                raise RunError(f"the processes {fault}")
        return self._codec.decode(summed[end_of_checksums:], self._sums), norm, summed[:end_of_flags]

    @property
    def _is_first_step(self) -> bool:
        return self.task.run_info.step == 0

    @property
    def _is_last_micro_batch(self) -> bool:
        return self._index == len(self.batch.parts) - 1

    @property
    def _defers_replica_sum(self) -> bool:
        """Under HSDP the replicas need to sum only once a step, provided that each micro-batch uses every unit."""
        return self.layout.replicas > 1 and not self.layout.find_unused_parameters

    def _choose_sum(self) -> OverlappedSum | None:
        if not self.overlap.is_on or self._is_first_step or not self.batch.parts:
            return None
        self.optimizer.refresh()
        trainable = [parameter for parameter in self.optimizer.parameters() if parameter.requires_grad]
        return self.overlap.sum_for(self.optimizer.phase, trainable)

    def _finish_fsdp_pass(self) -> None:
        reshard(self.task)
        if len(list_tensors(self.task, "parameters")) > self._parameter_count:
            raise UserError("a parameter was added during training, which FSDP cannot shard: add it in build_model")
        if self._defers_replica_sum and len(self.batch.parts) > 1:
            require_reduced_gradients(self.task)

    def _seed_for(self, label: Seed, *parts: int) -> int:
        phase = [self.optimizer.phase] if self.optimizer.phase else []
        again = [f"pass {count}"] if (count := self._passes[self.optimizer.phase]) > 1 else []
        return derive_seed(self.seed, label, self.task.run_info.step, *parts, *phase, *again)

    def _count_terms(self) -> None:
        """Terms have different counts, so these must be known before the first backward pass. Collective."""
        own: Sums = {}
        self._own_term_counts = []
        for part in self.batch.parts:
            current_forward.set(ForwardPass(part.is_padding))
            declared = self.task.count_items(part.data)
            counts: dict[str, Number] = {TERM + name: 0 if part.is_padding else declared[name] for name in declared}
            self._own_term_counts.append(counts)
            for name, count in counts.items():
                add_to(own, name, 0, count)
        sums = self._count_codec.decode(all_reduce_numbers(self._count_codec.encode(own)), own)
        self._term_counts = {name: count for name, (_, count) in sums.items()}

    def _own_share_of_term(self, name: str, gathered_count: Number) -> Number:
        return self._own_term_counts[self._index].get(name, 0) / _at_least_one(gathered_count)

    def _require_declared_counts(self, sums: Sums) -> None:
        for key, (_, count) in sums.items():
            name = re.sub(r"^call_\d+/", "", key)
            declared = self._term_counts.get(name, 0)
            if name.startswith(TERM) and not math.isclose(count, declared, rel_tol=1e-4):
                raise UserError(f"count_items gave {declared:g} for {name}, but forward counted {count:g}")

    def _check_loss(self, sums: Sums, loss: Number) -> None:
        if self.sharded and sums and self._loss_calls == 1 and not _has_graph(loss):
            raise UserError("under FSDP every micro-batch must run the model, but this loss does not depend on it")
        if self._forward.was_gathered and len(self.batch.parts) > 1 and not self._has_warned:
            if self.was_halved:
                raise UserError(
                    "the loss uses `gather`, so train.micro_batch_size=auto cannot halve: add processes instead"
                )
            self._has_warned = True
            warn(
                "`gather` sees one micro-batch of each process, not the whole batch, so train.micro_batch_size "
                "changes a loss that uses those rows. If so, leave it unset, and add processes if memory runs out."
            )

    def state_dict(self) -> dict[str, Any]:
        # The names' order is kept because a number's place in the all-reduce changes how it rounds.
        return self.guard.state_dict() | {"names": self._codec.names, "overlap_obstacle": self.overlap.obstacle}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.guard.load_state_dict(state)
        self._codec.names = state["names"]
        self.overlap.obstacle = state["overlap_obstacle"]


def _require_like_counts(sums: Sums, items: float) -> None:
    """One weight fits a micro-batch's losses only if their counts have the same ratio in all micro-batches.

    Just then do the two sides of the Cauchy-Schwarz inequality meet. Takes its sums out of the metrics.
    """
    for name in [name for name in sums if name.endswith(SPREAD)]:
        spread, count = sums.pop(name)
        if items and not math.isclose(spread * items, count**2, rel_tol=1e-5):
            raise UserError(
                "the losses of one micro-batch are means of different items, so their sum would depend on how the "
                "batch is split. Let forward return them as the terms of one loss, with count_items"
            )


def _at_least_one(count: Number) -> Number:
    """Turns a count of 0 into 1, without reading a tensor from its device."""
    return count + (count == 0)


def _has_graph(value: Number) -> bool:
    return getattr(value, "requires_grad", False)


@functools.lru_cache(8)
def _constant(value: float, dtype: torch.dtype, device: torch.device) -> Tensor:
    return torch.full((), value, dtype=dtype, device=device)
