"""Activation checkpointing."""

from typing import Any

from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from ..distributed.fsdp import blocks


def checkpoint_activations(task: nn.Module) -> None:
    """Makes each block compute its activations again in the backward pass, instead of keeping them."""
    for block in blocks(task) or [task.get_submodule("model")]:
        _recompute_in_backward(block)


def _recompute_in_backward(block: nn.Module) -> None:
    """torch's own wrapper would update BatchNorm's statistics twice, and recompute from the updated buffers."""
    forward = block.forward

    def checkpointed(*args: Any, **kwargs: Any) -> Any:
        first_buffers = {name: buffer.clone() for name, buffer in block.named_buffers()}
        is_first_pass = True

        def from_the_first_buffers(*args: Any, **kwargs: Any) -> Any:
            nonlocal is_first_pass
            updated = {} if is_first_pass else _swap_buffers(block, first_buffers)
            is_first_pass = False
            try:
                return forward(*args, **kwargs)
            finally:
                _swap_buffers(block, updated)

        return checkpoint(from_the_first_buffers if first_buffers else forward, *args, use_reentrant=False, **kwargs)

    block.forward = checkpointed


def _swap_buffers(block: nn.Module, buffers: dict[str, Tensor]) -> dict[str, Tensor]:
    replaced = {name: block.get_buffer(name) for name in buffers}
    for name, buffer in buffers.items():
        owner, _, attribute = name.rpartition(".")
        setattr(block.get_submodule(owner), attribute, buffer)
    return replaced
