"""One way to handle plain tensors and FSDP's sharded ones."""

from typing import Any

from torch import Tensor, empty_like


def is_sharded(tensor: Tensor) -> bool:
    return type(tensor).__name__ == "DTensor"  # importing it would slow every start


def local_part(tensor: Any) -> Tensor:
    return tensor.to_local() if is_sharded(tensor) else tensor


def whole(tensor: Any) -> Tensor:
    """The full tensor. For a sharded one, every process must call this."""
    return tensor.full_tensor() if is_sharded(tensor) else tensor


def shard_like(tensor: Tensor, like: Any) -> Tensor:
    """This process's part of a full tensor, laid out as `like` is. Fused optimizers rely on equal strides."""
    if tensor.shape != like.shape:
        return tensor
    if not is_sharded(like):
        return tensor if like.is_contiguous() else empty_like(like, dtype=tensor.dtype).copy_(tensor)
    from torch.distributed.tensor import distribute_tensor

    return distribute_tensor(tensor, like.device_mesh, like.placements, src_data_rank=None)
