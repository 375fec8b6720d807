"""Turns the backward passes of all micro-batches and ranks into the gradient of the global batch's mean loss.

A micro-batch's *summed* loss goes backward with the weight 1 / batch size. How many items, such as unmasked tokens,
the loss is a mean of is known only after the step's one all-reduce, and the gradient is corrected for that then.
"""

import functools
import math
from collections.abc import Generator, Sequence
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor

from ..console import warn
from ..data.datasets import USE_SHARES
from ..data.loader import Batch
from ..data.seeds import Seed, derive_seed, reseed
from ..distributed.accelerator import read_layout
from ..distributed.fsdp import is_fsdp, local_part, require_reduced_gradients, reshard
from ..distributed.group import ForwardPass, Number, all_reduce_numbers, current_forward, to_host
from ..errors import RunError, UserError
from ..model.buffers import Buffers
from ..model.ddp import Overlap, OverlappedSum, has_nested_backward, sum_gradients, total_norm
from ..model.metrics import TERM, Sums, SumsCodec, add_to, flatten_sums, loss_terms, sums_of, unflatten_sums
from ..model.modules import edit_count, list_tensors
from ..task import Task, overrides
from .non_finite import NonFiniteGuard
from .optimizers import PhaseOptimizer

if TYPE_CHECKING:
    from accelerate import Accelerator

MODULUS = 4093  # checksums this small add up exactly in float32
_accumulating: ContextVar["GradientAccumulator | None"] = ContextVar("accumulating", default=None)


class Loss(Tensor):
    """A micro-batch's mean loss, or anything computed from it, such as by adding a penalty.

    Its `backward` applies the micro-batch's share of the global batch and fp16's loss scale, so train.py need not.
    """

    def backward(  # type: ignore[override]
        self, gradient: Tensor | None = None, retain_graph: bool | None = None, **options: Any
    ) -> None:
        if not (accumulator := _accumulating.get()):
            raise UserError("the loss must go backward inside the loop over micro-batches, which weighs it")
        accumulator.backward(self, gradient, retain_graph=retain_graph, **options)

    def was_changed_in_place(self) -> bool:
        with torch._C.DisableTorchFunctionSubclass():  # a subclass's attributes are slow to read
            return edit_count([self]) > 0

    def __format__(self, spec: str) -> str:
        return format(self.as_subclass(Tensor), spec)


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
        self.backward_calls = 0  # in this micro-batch
        self.is_in_backward = False
        self._codec, self._count_codec = SumsCodec(), SumsCodec()
        self._parameter_count = len(list_tensors(task, "parameters"))
        self._has_terms = overrides(task, "count_items")
        self._has_warned = False
        # Of the phase that is under way:
        self.batch = Batch([], 0)
        self.optimizer: PhaseOptimizer
        self._sums: Sums = {}
        self._term_counts: dict[str, float] = {}  # over the global batch
        self._own_term_counts: list[dict[str, Number]] = []  # by micro-batch
        self._overlapped: OverlappedSum | None = None
        self._obstacle = ""  # to the overlap, found in the first step
        # Of the micro-batch:
        self._index = 0
        self._forward = ForwardPass()
        self._summed_loss = self._mean_loss = self._no_loss = torch.zeros(())
        self._loss_count: Number = 0

    def micro_batches(self, batch: Batch, optimizer: PhaseOptimizer) -> Generator[Any, None, None]:
        """Gives this rank's. They run under a seed of their own, and what follows under a shared one. Collective."""
        is_first_phase = batch is not self.batch
        self.batch, self.optimizer, self._sums = batch, optimizer, {}
        optimizer.is_accumulating = True
        if is_first_phase and self._has_terms:
            self._count_terms()
        self.buffers.broadcast()
        self._seed(Seed.FORWARD, self.rank)
        frozen = optimizer.freeze_other_phases()
        self._overlapped = self._choose_sum()
        _accumulating.set(self)
        try:
            for index, part in enumerate(batch.parts):
                self._index, self._forward, self.backward_calls = index, ForwardPass(part.is_padding), 0
                current_forward.set(self._forward)
                if self._defers_replica_sum:
                    self.task.set_requires_all_reduce(self._is_last_micro_batch)  # type: ignore[operator]
                yield part.data
                if not self.backward_calls:
                    raise UserError("each micro-batch needs `loss = run.loss(metrics)`, and then `loss.backward()`")
        finally:
            current_forward.set(None)
            _accumulating.set(None)
            for parameter in frozen:
                parameter.requires_grad_(True)
        self._seed(Seed.UPDATE)

    def mean_loss(self, metrics: object) -> Loss:
        """Notes the metrics, and returns the micro-batch's mean loss, as a hand-written loop has it."""
        sums = sums_of(metrics, self.task) if metrics != {} else {}  # nothing at all skips the phase
        loss: Any = 0.0
        self._loss_count = 0
        for name, (total, count) in sums.items():
            is_term = name.startswith(TERM) and "loss" not in sums
            if is_term and not self._has_terms:
                raise UserError("a loss with terms needs count_items(batch), which gives each one's count beforehand")
            if self._forward.was_gathered:  # all ranks have this value, and it must count once
                share = self._own_share_of_term(name, count) if is_term else 1 / self._forward.copies
                total, count = total * share, count * share
            if is_term:
                loss = loss + total * (self.batch.size / (self._term_counts.get(name) or 1))
                self._loss_count = len(self.batch.parts[self._index].places)
            elif name == "loss":
                loss, self._loss_count = total, count
            if not self._forward.is_padding:
                add_to(self._sums, name, total.detach() if _has_graph(total) else total, count)
        self._check_loss(sums, loss)
        if not _has_graph(loss):  # a micro-batch may have nothing in it
            loss = torch.zeros((), device=self.device, requires_grad=True)
        mean: Any = loss / _at_least_one(self._loss_count)
        self._summed_loss, self._mean_loss = loss, mean
        mean.__class__ = Loss  # `as_subclass` would cost one more operation
        return mean

    def backward(self, loss: Loss, gradient: Tensor | None, **options: Any) -> None:
        """Sends the summed loss backward, weighed by an example's share of the global batch and fp16's loss scale."""
        share = self.guard.loss_scale / self.batch.size * (self.world_size if self.sharded else 1)  # FSDP averages
        weight = _constant(0.0 if self._forward.is_padding else share, self._summed_loss.dtype, self.device)
        is_unedited = loss is self._mean_loss and gradient is None and not loss.was_changed_in_place()
        if is_unedited:  # the division and the count would cancel, but for their rounding
            root = self._summed_loss
        else:
            root = loss.as_subclass(Tensor)
            weight = (weight * self._loss_count * (1 if gradient is None else gradient)).to(root.dtype).detach()
        self.backward_calls += 1
        self.optimizer.has_partial_gradients = True
        if self._is_first_step and not self._obstacle:
            if has_nested_backward(root):
                self._obstacle = "the model has a reentrant checkpoint"
            elif self.backward_calls > 1:
                self._obstacle = "a micro-batch has several backward passes"
        self.is_in_backward = True
        if not (self._overlapped and self._is_last_micro_batch):
            root.backward(weight, **options)
        elif self.backward_calls == 1:
            self._overlapped.backward(root, weight, **options)
        else:
            raise UserError("DDP has sent the gradients already: add the losses up, or set distributed.overlap=false")
        self.is_in_backward = False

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
            return StepResult(sums, 0, 0.0, False, flags)

        terms = loss_terms(sums)
        loss, items = map(sum, zip(*terms.values(), strict=True))
        if "loss" not in terms:
            self._require_declared_counts(terms)
        items_per_example = (items or 1) / self.batch.size
        factor = (self.batch.size / (items or 1) if "loss" in terms else 1) / self.guard.loss_scale
        finite = math.isfinite(loss) and math.isfinite(norm * factor)
        if not finite:
            self.buffers.roll_back()
        elif factor != 1 and norm:
            torch._foreach_mul_(local_gradients(parameters), factor)
        if items and not norm and all(parameter.grad is None for parameter in parameters):
            whose = f"of the phase {self.optimizer.phase}" if self.optimizer.phase else "that is trainable"
            raise UserError(f"the loss does not depend on any parameter {whose}: is it detached, or are all frozen?")
        step, phase = self.task.run_info.step, self.optimizer.phase
        self.guard.update(finite, math.isfinite(loss), step, phase, items_per_example if "loss" in terms else 1)
        self.optimizer.has_usable_gradients = finite and items > 0
        return StepResult(sums, items, norm * factor, self.optimizer.has_usable_gradients, flags)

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
        else:
            by_ddp = self._overlapped.parameter_ids if self._overlapped else set()
            rest = [parameter for parameter in parameters if id(parameter) not in by_ddp]
            done = local_gradients([parameter for parameter in parameters if id(parameter) in by_ddp])
            summed, norm = sum_gradients(rest, done, own, self.device, self.layout.reduce_dtype)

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
        if not self.overlap.is_on or self._is_first_step:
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

    def _seed(self, label: Seed, *parts: int) -> None:
        phase = [self.optimizer.phase] if self.optimizer.phase else []
        reseed(derive_seed(self.seed, label, self.task.run_info.step, *parts, *phase), self.device)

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

    def _require_declared_counts(self, terms: Sums) -> None:
        for name, (_, count) in terms.items():
            if not math.isclose(count, declared := self._term_counts.get(name, 0), rel_tol=1e-4):
                raise UserError(f"count_items gave {declared:g} for {name}, but forward counted {count:g}")

    def _check_loss(self, sums: Sums, loss: Number) -> None:
        if self.sharded and sums and not _has_graph(loss):
            raise UserError("under FSDP every micro-batch must run the model, but this loss does not depend on it")
        if self._forward.was_gathered and len(self.batch.parts) > 1 and not self._has_warned:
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


def local_gradients(parameters: Sequence[Tensor]) -> list[Tensor]:
    """Returns the gradients' numbers that this rank holds, as dense tensors to read or scale in place."""
    found = []
    for parameter in parameters:
        if (gradient := parameter.grad) is not None:
            if gradient.is_sparse:
                parameter.grad = gradient = gradient.coalesce()
            found.append(gradient.values() if gradient.is_sparse else local_part(gradient))
    return found


def _at_least_one(count: Number) -> Number:
    """Turns a count of 0 into 1, without reading a tensor from its device."""
    return count + (count == 0)


def _has_graph(value: Number) -> bool:
    return getattr(value, "requires_grad", False)


@functools.lru_cache(8)
def _constant(value: float, dtype: torch.dtype, device: torch.device) -> Tensor:
    return torch.full((), value, dtype=dtype, device=device)
