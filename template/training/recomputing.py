"""Activation checkpointing that leaves a block's buffers as one forward pass would."""

from typing import Any

from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from ..task import Task
from .sharding import blocks


def recompute_blocks(task: Task) -> None:
    for block in blocks(task) or [task.model]:
        _recompute_in_backward(block)


def _recompute_in_backward(block: nn.Module) -> None:
    forward = block.forward

    def checkpointed(*args: Any, **kwargs: Any) -> Any:
        before = {name: buffer.clone() for name, buffer in block.named_buffers()}
        passes: list[None] = []

        def again_from_the_same_buffers(*args: Any, **kwargs: Any) -> Any:
            passes.append(None)
            after = _exchange(block, before) if len(passes) > 1 else {}
            try:
                return forward(*args, **kwargs)
            finally:
                _exchange(block, after)

        return checkpoint(again_from_the_same_buffers if before else forward, *args, use_reentrant=False, **kwargs)

    block.forward = checkpointed


def _exchange(block: nn.Module, buffers: dict[str, Tensor]) -> dict[str, Tensor]:
    replaced = {name: block.get_buffer(name) for name in buffers}
    for name, buffer in buffers.items():
        owner, _, attribute = name.rpartition(".")
        setattr(block.get_submodule(owner), attribute, buffer)
    return replaced
