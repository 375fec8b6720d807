"""The rows of all processes, for a loss that compares each example with all the others."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from .processes import get_rank, get_world_size, is_distributed, sum_over_processes


class MicroBatch:
    """What `gather` and the loop tell each other about the forward pass that is under way."""

    def __init__(self) -> None:
        self.begin()

    def begin(self, is_filler: bool = False) -> None:
        self.is_filler, self.was_gathered = is_filler, False
        self.copies = 1  # the processes that compute the same loss from gathered rows


micro_batch = MicroBatch()


def gather(tensor: Tensor) -> Tensor:
    """The rows of all processes in order, with gradients. All must call it, and each may have any number of rows."""
    micro_batch.was_gathered = True
    if not is_distributed():
        return tensor
    return _Gather.apply(tensor[:0] if micro_batch.is_filler else tensor)


class _Gather(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, rows: Tensor) -> Tensor:
        rank, ranks = get_rank(), range(get_world_size())
        own = [len(rows) * (each == rank) for each in ranks]
        *sizes, micro_batch.copies = map(round, sum_over_processes([*own, not micro_batch.is_filler]))
        context.start, context.size = sum(sizes[:rank]), len(rows)
        padded = rows.new_zeros(max(sizes), *rows.shape[1:])
        padded[: len(rows)] = rows
        shares = [torch.empty_like(padded) for _ in ranks]
        dist.all_gather(shares, padded)
        return torch.cat([share[:size] for share, size in zip(shares, sizes, strict=True)])

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(context: Any, gradient: Tensor) -> Tensor:
        """Every process has used these rows, so their gradient is the sum of all."""
        total = gradient.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(total)
        return total.narrow(0, context.start, context.size)
