"""Data parallelism without sharding: sums the ranks' gradients.

There are two ways to sum. `OverlappedSum` uses torch's DistributedDataParallel, which sends gradients while the
backward pass goes on. `sum_gradients` waits until it is over, and in return takes any backward passes and gradients.
"""

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from ..console import note
from ..distributed.fsdp import is_fsdp
from ..distributed.group import Number, all_gather_object, gather, to_vector
from ..errors import UserError
from ..ranks import is_distributed
from .grad import Gradients, add_gradients, local_gradients, take_gradients, total_norm

BUCKET = 1 << 24  # numbers in one all-reduce of the plain sum, which need as much memory again
DDP_BUCKET = 25 << 20  # bytes; a model of one bucket has nothing to overlap
NONE, DENSE, SPARSE = 0, 1, -1  # kinds of gradient, whose sum over the ranks keeps the sign
EMBEDDINGS = (nn.Embedding, nn.EmbeddingBag)
EARLIER_RELEASE = "the run began under an earlier release"
LATE_SPARSE = (
    "a gradient has become sparse, which DDP cannot sum during the backward pass: set distributed.overlap=false"
)


class _Identity(nn.Module):
    """Holds the parameters for DDP, and passes a loss through."""

    def __init__(self, parameters: Sequence[Tensor], device: torch.device) -> None:
        super().__init__()
        # DDP starts to send only when some gradient is ready, and the loss of an empty micro-batch would reach none.
        self.always_used = nn.Parameter(torch.zeros((), device=device))
        self.never_used = nn.Parameter(torch.zeros((), device=device))  # or DDP warns that it finds no unused one
        self.held = nn.ParameterList(parameters)

    def forward(self, compute_loss: Callable[[], Tensor | None]) -> Tensor | None:
        loss = compute_loss()
        return None if loss is None else loss + self.always_used


class OverlappedSum:
    """Sums the gradients of these parameters over all ranks, during the backward pass of a step's last micro-batch.

    DDP wraps the final loss here, and not the model. So it sees just the parameters which that loss reaches, whatever
    `forward` returned and train.py added. It fixes its parameters when it is built: for others, build another.
    """

    def __init__(self, parameters: list[Tensor], device: torch.device, reduce_dtype: torch.dtype) -> None:
        self.parameters, self.parameter_ids = parameters, set(map(id, parameters))
        self.device, self.reduce_dtype = device, reduce_dtype
        # find_unused_parameters also keeps DDP from regrouping its buckets after a step. On three ranks or more that
        # would change the rounding, and a resumed run would differ.
        holder = _Identity(parameters, device)
        self.ddp = DistributedDataParallel(holder, init_sync=False, find_unused_parameters=True)
        self.ddp.register_comm_hook(reduce_dtype, _sum_bucket)
        self._is_used: list[bool] = []  # by this rank
        self._late: Gradients = []  # what came after DDP had sent

    def backward(self, loss: Tensor, weight: Tensor | None, **options: Any) -> None:
        """Runs the micro-batch's first backward pass. Collective."""
        nodes = graph_of(loss)
        if is_nested(nodes) or options.get("inputs") is not None or options.get("create_graph"):
            loss.backward(weight, **options)  # DDP cannot follow such a pass, and only sends afterwards
            loss, weight, options, nodes = torch.zeros((), device=self.device), None, {}, set()
        reached = {id(node.variable) for node in nodes if hasattr(node, "variable")}
        self._is_used = [parameter.grad is not None or id(parameter) in reached for parameter in self.parameters]
        for parameter, is_used in zip(self.parameters, self._is_used, strict=True):
            if not is_used:  # DDP expects a gradient after any backward pass, also one that has since been zeroed
                parameter.grad = torch.zeros_like(parameter)
        try:
            self.ddp(lambda: loss).backward(weight, **options)
        except RuntimeError as error:
            if any(parameter.grad is not None and parameter.grad.is_sparse for parameter in self.parameters):
                raise UserError(LATE_SPARSE) from error
            raise

    def backward_again(self, loss: Tensor, weight: Tensor, **options: Any) -> None:
        """Runs a further backward pass, and keeps its gradient for `finish` to sum."""
        summed = take_gradients(self.parameters)
        add_gradients(self._late)
        loss.backward(weight, **options)
        self._late = take_gradients(self.parameters)
        add_gradients(summed)

    def finish(self, parameters: list[Tensor], numbers: Sequence[Number]) -> tuple[list[float], float]:
        """Is `sum_gradients`, for all that DDP has not summed. Collective."""
        rest = [parameter for parameter in parameters if id(parameter) not in self.parameter_ids]
        own = [*numbers, bool(self._late), *self._is_used]
        summed, norm = sum_gradients(rest, local_gradients(self.parameters), own, self.device, self.reduce_dtype)
        has_late, *users = summed[len(numbers) :]
        for parameter, count in zip(self.parameters, users, strict=True):
            if not count:
                parameter.grad = None
        if has_late:
            early = take_gradients(self.parameters)
            add_gradients(self._late)
            sum_gradients(self.parameters, [], [], self.device, self.reduce_dtype)
            add_gradients(early)
            self._late, norm = [], total_norm(local_gradients(parameters)).item()
        return summed[: len(numbers)], norm


def graph_of(loss: Tensor) -> set[Any]:
    """Returns the nodes that the loss's backward pass would visit."""
    waiting, seen = [loss.grad_fn], set()
    while waiting:
        if (node := waiting.pop()) is not None and node not in seen:
            seen.add(node)
            waiting += [earlier for earlier, _ in node.next_functions]
    return seen


def is_nested(nodes: set[Any]) -> bool:
    """Tells whether one is a reentrant checkpoint, which hides the parameters inside it."""
    return any("CheckpointFunction" in kind.__name__ for kind in set(map(type, nodes)))


def _sum_bucket(reduce_dtype: torch.dtype, bucket: dist.GradBucket) -> torch.futures.Future[Tensor]:
    """DDP's own hooks average, and its bf16 one refuses all but NCCL."""
    gradients = bucket.buffer()
    is_narrowed = reduce_dtype != torch.float32
    sent = gradients.to(reduce_dtype if is_narrowed else torch.promote_types(gradients.dtype, torch.float32))
    work: Any = dist.all_reduce(sent, async_op=True)
    return work.get_future().then(lambda done: gradients.copy_(done.value()[0]))


def wants_overlap(setting: str | bool, task: nn.Module) -> bool:
    size = sum(parameter.nbytes for parameter in task.parameters() if parameter.requires_grad)
    return size > DDP_BUCKET if setting == "auto" else bool(setting)


class Overlap:
    """Chooses between the two sums, by distributed.overlap, the model, and what the run's first step shows.

    That step always takes the plain sum, and looks for what DDP cannot overlap. Checkpoints keep what it found, so
    every launch of a run makes the same choice.
    """

    def __init__(self, setting: str | bool, task: nn.Module, device: torch.device, reduce_dtype: torch.dtype) -> None:
        self.setting, self.task, self.device, self.reduce_dtype = setting, task, device, reduce_dtype
        self.is_wanted = wants_overlap(setting, task) and is_distributed() and not is_fsdp(task)
        self._sparse = {id(layer.weight) for layer in task.modules() if isinstance(layer, EMBEDDINGS) and layer.sparse}
        self.obstacle = ""
        self._sums: dict[str | None, OverlappedSum] = {}

    @property
    def is_on(self) -> bool:
        is_overruled = self.obstacle == EARLIER_RELEASE and self.setting is True
        return self.is_wanted and (not self.obstacle or is_overruled)

    def describe(self) -> str:
        if self.is_on:
            return "summed by torch's DDP, during the backward pass"
        because = f", because {self.obstacle}" if self.is_wanted else ""
        return f"a plain sum after the backward pass{because}"

    def sum_for(self, phase: str | None, parameters: list[Tensor]) -> OverlappedSum:
        """Returns the phase's DDP, which is built anew when other parameters are trainable than before."""
        parameters = [parameter for parameter in parameters if id(parameter) not in self._sparse]
        if phase not in self._sums or self._sums[phase].parameter_ids != set(map(id, parameters)):
            self._sums.pop(phase, None)
            # DDP sends its buckets in the reverse of this order, which should be that of the backward pass.
            places = {id(parameter): place for place, parameter in enumerate(self.task.parameters())}
            in_order = sorted(parameters, key=lambda parameter: places.get(id(parameter), -1))
            self._sums[phase] = OverlappedSum(in_order, self.device, self.reduce_dtype)
        return self._sums[phase]

    def agree_on(self, own_obstacle: str) -> None:
        """Takes note of what any rank has met in the first step. Collective."""
        if (obstacle := max(all_gather_object(own_obstacle))) and not self.obstacle:
            if self.is_on:
                note(f"gradients are summed after the backward pass and not during it, because {obstacle}")
            self.obstacle = obstacle


class SplitAtBuckets(nn.Module):
    """Calls a compiled model inside a DDP, where the compiler cuts its graph so that gradients come in buckets."""

    def __init__(self, module: nn.Module, device: torch.device) -> None:
        super().__init__()
        self.module = module
        self._ddp = [DistributedDataParallel(_Identity([], device), init_sync=False)]  # in a list, it is no submodule

    def forward(self, *inputs: Any) -> Any:
        outputs = []
        with self._ddp[0].no_sync():
            self._ddp[0](lambda: outputs.append(self.module(*inputs)))
        return outputs[0]


@torch.no_grad()
def sum_gradients(
    parameters: list[Tensor],
    summed_already: list[Tensor],
    numbers: Sequence[Number],
    device: torch.device,
    reduce_dtype: torch.dtype,
) -> tuple[list[float], float]:
    """The plain sum. Sums the parameters' gradients over all ranks, and `numbers` with them. Collective.

    Returns the sums of the numbers, and the norm of these gradients and `summed_already` together.
    """
    kinds = [NONE if weight.grad is None else SPARSE if weight.grad.is_sparse else DENSE for weight in parameters]
    sparse_rows = {}
    gradients = []
    for parameter in parameters:
        if parameter.grad is not None and parameter.grad.is_sparse:
            sparse_rows[id(parameter)] = parameter.grad.coalesce().indices()[0]
        parameter.grad = dense = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad.to_dense()
        gradients.append(torch.view_as_real(dense) if dense.is_complex() else dense)

    is_double = any(gradient.dtype == torch.float64 for gradient in gradients + summed_already)
    vector = to_vector([*kinds, *numbers], torch.float64 if is_double else torch.float32, device)
    if reduce_dtype == torch.float32:
        _all_reduce([vector, *gradients], vector.dtype)
    else:  # counts must stay exact
        _all_reduce([vector], vector.dtype)
        _all_reduce(gradients, reduce_dtype)
    *sums, norm = torch.cat([vector, total_norm(gradients + summed_already).to(vector)[None]]).tolist()

    for parameter, kind in zip(parameters, sums, strict=False):
        if kind == NONE:  # optimizers leave a parameter without a gradient alone, but not one with zeros
            parameter.grad = None
        elif kind < NONE and parameter.grad is not None:  # and likewise a row of a sparse one
            rows = gather(sparse_rows.get(id(parameter), torch.zeros(0, dtype=torch.long, device=device))).unique()
            values = parameter.grad[rows]
            parameter.grad = torch.sparse_coo_tensor(rows[None], values, parameter.shape, check_invariants=False)
    return sums[len(parameters) :], norm


def _all_reduce(tensors: list[Tensor], dtype: torch.dtype) -> None:
    for bucket in _buckets(tensors):
        flat = torch.cat([tensor.reshape(-1) for tensor in bucket]).to(dtype)
        dist.all_reduce(flat)
        pieces = iter(flat.split([tensor.numel() for tensor in bucket]))
        for _, run in itertools.groupby(bucket, lambda tensor: tensor.dtype):  # torch 2.10 on CUDA assumes one dtype
            targets = list(run)
            torch._foreach_copy_(targets, [next(pieces).view(tensor.shape) for tensor in targets])


def _buckets(tensors: list[Tensor]) -> Iterator[list[Tensor]]:
    bucket, size = [], 0
    for tensor in tensors:
        bucket.append(tensor)
        size += tensor.numel()
        if size >= BUCKET or tensor is tensors[-1]:
            yield bucket
            bucket, size = [], 0
