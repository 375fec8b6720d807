"""Activation checkpointing."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from ..distributed.fsdp import blocks
from ..distributed.group import current_forward


def checkpoint_activations(task: nn.Module) -> None:
    """Makes each block compute its activations again in the backward pass, instead of keeping them."""
    for block in blocks(task) or [task.get_submodule("model")]:
        _recompute_in_backward(block)


def _recompute_in_backward(block: nn.Module) -> None:
    """torch's own wrapper would update BatchNorm's statistics twice, and recompute from the updated buffers."""
    forward = block.forward

    def checkpointed(*args: Any, **kwargs: Any) -> Any:
        first_buffers = {name: buffer.clone() for name, buffer in block.named_buffers()}
        is_first_pass, forward_pass = True, None if torch.compiler.is_compiling() else current_forward.get()

        def as_at_first(*args: Any, **kwargs: Any) -> Any:
            nonlocal is_first_pass
            updated = {} if is_first_pass else _swap_buffers(block, first_buffers)
            is_first_pass = False
            token = current_forward.set(forward_pass)  # on a GPU, the backward pass has a thread of its own
            try:
                return forward(*args, **kwargs)
            finally:
                current_forward.reset(token)
                _swap_buffers(block, updated)

        is_plain = torch.compiler.is_compiling() and not first_buffers  # the compiler cannot trace the other
        return checkpoint(forward if is_plain else as_at_first, *args, use_reentrant=False, **kwargs)

    block.forward = checkpointed


def _swap_buffers(block: nn.Module, buffers: dict[str, Tensor]) -> dict[str, Tensor]:
    replaced = {name: block.get_buffer(name) for name in buffers}
    for name, buffer in buffers.items():
        owner, _, attribute = name.rpartition(".")
        setattr(block.get_submodule(owner), attribute, buffer)
    return replaced
