"""What is in the parameters' `.grad`: reads it, sets it aside, and adds it back."""

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from ..distributed.fsdp import local_part

Gradients = list[tuple[Tensor, Tensor]]  # each with its parameter first


def local_gradients(parameters: Sequence[Tensor]) -> list[Tensor]:
    """Returns the gradients' numbers that this rank holds, as dense tensors to read or scale in place."""
    found = []
    for parameter in parameters:
        if (gradient := parameter.grad) is not None:
            if gradient.is_sparse:
                parameter.grad = gradient = gradient.coalesce()
            found.append(gradient.values() if gradient.is_sparse else local_part(gradient))
    return found


def total_norm(tensors: list[Tensor]) -> Tensor:
    return torch.linalg.vector_norm(torch.stack(torch._foreach_norm(tensors))) if tensors else torch.zeros(())


def take_gradients(parameters: Iterable[Tensor]) -> Gradients:
    taken = [(parameter, parameter.grad) for parameter in parameters if parameter.grad is not None]
    for parameter, _ in taken:
        parameter.grad = None
    return taken


@torch.no_grad()
def add_gradients(taken: Gradients) -> None:
    """Adds into the tensors that were taken, as autograd does."""
    for parameter, gradient in taken:
        if (new := parameter.grad) is None:
            parameter.grad = gradient
        else:
            parameter.grad = new.add_(gradient) if gradient.is_sparse and not new.is_sparse else gradient.add_(new)


def gradient_stamp(parameters: Iterable[Tensor], is_sharded: bool = False) -> int:
    """Returns a number that changes when a gradient is replaced or changed in place. It reads no values."""
    stamp = 0
    for parameter in parameters:
        if (gradient := parameter.grad) is not None:
            stamp += id(gradient) + gradient._version
            if is_sharded:  # FSDP adds into the shard
                stamp += getattr(gradient, "_local_tensor", gradient)._version
    return stamp
