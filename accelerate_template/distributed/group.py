"""The collectives of the process group.

A collective must be called by every rank, and gives up after distributed.timeout. For waits without a limit, see
rendezvous.py. All of these also work without a process group.
"""

from collections.abc import Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from ..ranks import get_rank, get_world_size, is_distributed, is_main_process

T = TypeVar("T")
Number = Tensor | float  # a tensor has no dimension


def to_host(values: Sequence[Number]) -> list[float]:
    """Returns the values as Python numbers, in one read from the device."""
    numbers: list[Any] = [value.item() if isinstance(value, Tensor) and value.is_cpu else value for value in values]
    if not (tensors := [value for value in numbers if isinstance(value, Tensor)]):
        return numbers
    read = iter(torch.stack([tensor.to(tensors[0].device) for tensor in tensors]).tolist())
    return [next(read) if isinstance(value, Tensor) else value for value in numbers]


def to_vector(values: Sequence[Number], dtype: torch.dtype, device: torch.device | str) -> Tensor:
    """Returns the values in one tensor, without a read from the device."""
    vector = torch.tensor([0 if isinstance(value, Tensor) else value for value in values], dtype=dtype)
    vector = vector.to(device, non_blocking=True)
    for index, value in enumerate(values):
        if isinstance(value, Tensor):
            vector[index] = value.detach()
    return vector


def all_reduce_numbers(values: Sequence[Number]) -> list[float]:
    """Returns each value summed over all ranks, with one read from the device. Collective."""
    if not is_distributed():
        return to_host(values)
    vector = to_vector(values, torch.float64, "cuda" if dist.get_backend() == "nccl" else "cpu")
    dist.all_reduce(vector)
    return vector.tolist()


def all_gather_object(value: T) -> list[T]:
    """Returns every rank's value, by rank. Too slow for each step. Collective."""
    values = [value] * get_world_size()
    if is_distributed():
        dist.all_gather_object(values, value)
    return values


@torch.no_grad()
def broadcast_tensors(tensors: list[Tensor]) -> None:
    """Gives every rank the values of rank 0, in place and in one message. Collective."""
    tensors = [tensor for tensor in tensors if tensor.layout == torch.strided and tensor.numel()]
    if not tensors or not is_distributed():
        return
    tensors.sort(key=lambda tensor: -tensor.element_size())  # so that each starts at a multiple of its own size
    flat = torch.cat([tensor.reshape(-1).view(torch.uint8) for tensor in tensors])
    dist.broadcast(flat, 0)
    if not is_main_process():
        for tensor, piece in zip(tensors, flat.split([tensor.nbytes for tensor in tensors]), strict=True):
            tensor.copy_(piece.view(tensor.dtype).view(tensor.shape))


@dataclass
class ForwardPass:
    """What the loop and `gather` tell each other about the call of the task that is under way."""

    is_padding: bool = False  # the micro-batch only keeps this rank in step, and counts for nothing
    was_gathered: bool = False
    copies: int = 1  # the ranks that compute the same loss from gathered rows


current_forward: ContextVar[ForwardPass | None] = ContextVar("current_forward", default=None)


def gather(tensor: Tensor) -> Tensor:
    """Returns the rows of all ranks in order, with gradients. Each may have any number of rows. Collective."""
    forward_pass = current_forward.get() or ForwardPass()
    forward_pass.was_gathered = True
    if not is_distributed():
        return tensor
    return _Gather.apply(tensor[:0] if forward_pass.is_padding else tensor, forward_pass)


class _Gather(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, rows: Tensor, forward_pass: ForwardPass) -> Tensor:
        own_size = [len(rows) if rank == get_rank() else 0 for rank in range(get_world_size())]
        *sizes, forward_pass.copies = map(round, all_reduce_numbers([*own_size, not forward_pass.is_padding]))
        context.start, context.size = sum(sizes[: get_rank()]), len(rows)
        padded = rows.new_zeros(max(sizes), *rows.shape[1:])
        padded[: len(rows)] = rows
        shares = [torch.empty_like(padded) for _ in sizes]
        dist.all_gather(shares, padded)
        return torch.cat([share[:size] for share, size in zip(shares, sizes, strict=True)])

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None]:
        """Every rank has used these rows, so their gradient is the sum of all."""
        total = gradient.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(total)
        return total.narrow(0, context.start, context.size), None
