"""Keeps the processes' copies of a model equal.

There is no DistributedDataParallel, which fixes the trainable parameters when it is built and wants a gradient for each
in one backward pass. Summing afterwards allows any number of passes, over any parameters.
"""

import itertools
from collections.abc import Iterator, Sequence

import torch
import torch.distributed as dist
from torch import Tensor, nn

from ..utils import gather, is_distributed, is_main_process, warn
from ..utils.gradients import total_norm
from ..utils.processes import as_vector, from_each_process
from ..utils.shards import is_sharded
from ..utils.weights import list_tensors, put_back

BUCKET = 1 << 24  # numbers in one collective, which need as much memory again
NONE, DENSE, SPARSE = 0, 1, -1
STATISTICS = ("running_mean", "running_var", "num_batches_tracked")


@torch.no_grad()
def sum_gradients(
    parameters: list[Tensor], numbers: Sequence[Tensor | float], device: torch.device
) -> tuple[list[float], float]:
    """Sums the gradients over all processes, and `numbers` in the same collective. Returns those, and the norm."""
    kinds = [NONE if each.grad is None else SPARSE if each.grad.is_sparse else DENSE for each in parameters]
    rows = {
        id(each): each.grad.coalesce().indices()[0]
        for each in parameters
        if each.grad is not None and each.grad.is_sparse
    }
    gradients = []
    for parameter in parameters:
        parameter.grad = dense = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad.to_dense()
        gradients.append(torch.view_as_real(dense) if dense.is_complex() else dense)
    dtype = torch.float64 if any(each.dtype == torch.float64 for each in gradients) else torch.float32
    vector = as_vector([*kinds, *numbers], dtype, device)
    for bucket in _buckets([vector, *gradients]):
        flat = torch.cat([each.reshape(-1) for each in bucket]).to(dtype)
        dist.all_reduce(flat)
        pieces = flat.split([each.numel() for each in bucket])
        torch._foreach_copy_(bucket, [piece.view(each.shape) for piece, each in zip(pieces, bucket, strict=True)])

    *sums, norm = torch.cat([vector, total_norm(gradients).to(vector)[None]]).tolist()
    for parameter, kind in zip(parameters, sums, strict=False):
        if kind == NONE:  # optimizers leave a parameter without a gradient alone, but not one with zeros
            parameter.grad = None
        elif kind < NONE and parameter.grad is not None:  # and likewise a row
            used = gather(rows.get(id(parameter), torch.zeros(0, dtype=torch.long, device=device))).unique()
            parameter.grad = torch.sparse_coo_tensor(
                used[None], parameter.grad[used], parameter.shape, check_invariants=False
            )
    return sums[len(parameters) :], norm


def _buckets(tensors: list[Tensor]) -> Iterator[list[Tensor]]:
    bucket, size = [], 0
    for tensor in tensors:
        bucket.append(tensor)
        size += tensor.numel()
        if size >= BUCKET or tensor is tensors[-1]:
            yield bucket
            bucket, size = [], 0


@torch.no_grad()
def take_from_main(tensors: list[Tensor]) -> None:
    """Gives every process the main one's values, in one collective."""
    tensors = [each for each in tensors if each.layout == torch.strided and each.numel()]
    if not tensors or not is_distributed():
        return
    tensors.sort(key=lambda each: -each.element_size())  # so that each starts at a multiple of its own size
    flat = torch.cat([each.reshape(-1).view(torch.uint8) for each in tensors])
    dist.broadcast(flat, 0)
    if not is_main_process():
        for tensor, piece in zip(tensors, flat.split([each.nbytes for each in tensors]), strict=True):
            tensor.copy_(piece.view(tensor.dtype).view(tensor.shape))


@torch.no_grad()
def warn_of_drift(model: nn.Module) -> bool:
    """Whether the processes' copies of a parameter differ, as when `forward` changes it from its own examples."""
    own = {name: each for name, each in model.named_parameters() if each.requires_grad and not is_sharded(each)}
    if not (own and is_distributed()):
        return False
    norms = torch.tensor(from_each_process([each.norm().item() for each in own.values()]))
    differs = ~norms.isclose(norms[0], equal_nan=True).all(0)
    if names := list(itertools.compress(own, differs)):
        warn(
            f"the processes have different values in the parameter {names[0]}, so the run depends on the layout, and a "
            "resume is not exact. If forward changes it, as by max_norm, do so from the whole batch, with `gather`."
        )
    return bool(names)


class Buffers:
    """The buffers that checkpoints hold. Every step starts from the main process's, as a resumed one would."""

    def __init__(self, model: nn.Module) -> None:
        self.model = model
        self.is_saved: dict[str, bool] = {}
        self.before: dict[str, Tensor] = {}
        self.passes, self.has_warned = 0, False

    def current(self) -> dict[str, Tensor]:
        if not list_tensors(self.model, "_buffers"):
            return {}
        buffers = dict(self.model.named_buffers())
        if buffers.keys() - self.is_saved.keys():
            saved = self.model.state_dict()
            self.is_saved = {name: name in saved and each.layout == torch.strided for name, each in buffers.items()}
        return {name: buffer for name, buffer in buffers.items() if self.is_saved[name]}

    def share_and_remember(self) -> None:
        buffers = self.current()
        self.passes += 1
        if buffers and is_distributed():
            is_checked = self.passes.bit_count() == 1 and not self.has_warned  # ever more rarely, as it is slow
            own = {name: each.clone() for name, each in buffers.items() if is_checked}
            take_from_main(list(buffers.values()))
            if is_checked:
                self._warn_of_lost_values(own, buffers)
        self.before = {name: buffer.clone() for name, buffer in buffers.items()}

    def roll_back(self) -> None:
        put_back(self.model, self.before)

    def size(self) -> int:
        return sum(each.numel() for each in self.current().values()) if self.is_saved else 0

    def _warn_of_lost_values(self, own: dict[str, Tensor], shared: dict[str, Tensor]) -> None:
        differing = [name for name in own if not own[name].allclose(shared[name], rtol=0, atol=0, equal_nan=True)]
        names = sorted(
            {name for each in from_each_process(differing) for name in each if not name.endswith(STATISTICS)}
        )
        if names:
            self.has_warned = True
            warn(
                f"the processes have different values in the buffer {', '.join(names)}, and the main one's replace "
                "the others' at each step. To update a buffer from the whole batch, use `gather`."
            )
