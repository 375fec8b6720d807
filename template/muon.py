"""Muon (Jordan et al., 2024). torch's own takes a matrix at a time, in bf16, which many CPUs only emulate."""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

MOST_AT_ONCE = 1 << 26  # numbers in one batch of matrices, which under FSDP are whole meanwhile


class Muon(torch.optim.Optimizer):
    """Momentum, with each matrix's update replaced by the nearest orthogonal one."""

    def __init__(self, params: Iterable[Tensor], lr: float, momentum: float = 0.9, weight_decay: float = 0.0) -> None:
        super().__init__(params, {"lr": lr, "momentum": momentum, "weight_decay": weight_decay})
        if any(matrix.ndim != 2 for group in self.param_groups for matrix in group["params"]):
            raise ValueError("Muon takes only matrices: choose them in the task's `optimizers`")

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        for group in self.param_groups:
            by_shape = defaultdict(list)
            for matrix in group["params"]:
                if matrix.grad is not None:
                    by_shape[matrix.shape, matrix.dtype].append(matrix)
            for (shape, _), matrices in by_shape.items():
                count = max(1, MOST_AT_ONCE // shape.numel())
                for start in range(0, len(matrices), count):
                    self._update(matrices[start : start + count], group)

    def _update(self, matrices: list[Any], group: dict[str, Any]) -> None:
        for matrix in matrices:
            if not self.state[matrix]:
                self.state[matrix]["average"] = torch.zeros_like(matrix)
        gradients = [matrix.grad for matrix in matrices]
        averages = [self.state[matrix]["average"] for matrix in matrices]
        torch._foreach_lerp_(averages, gradients, 1 - group["momentum"])
        pairs = zip(gradients, averages, strict=True)
        directions: Any = torch.stack([gradient.lerp(average, group["momentum"]) for gradient, average in pairs])
        if hasattr(directions, "full_tensor"):  # under FSDP, each process computes all and keeps its rows
            whole = orthogonalise(directions.full_tensor())
            mesh, placements = directions.device_mesh, directions.placements
            updates = type(directions).from_local(whole, mesh).redistribute(mesh, placements)
        else:
            updates = orthogonalise(directions)
        rows, columns = matrices[0].shape
        torch._foreach_mul_(matrices, 1 - group["lr"] * group["weight_decay"])
        torch._foreach_sub_(matrices, updates.unbind(), alpha=group["lr"] * max(1, rows / columns) ** 0.5)


def orthogonalise(matrices: Tensor) -> Tensor:
    """Takes a matrix or a batch of them. Five Newton-Schulz steps bring every singular value near 1."""
    if matrices.ndim == 2:
        return orthogonalise(matrices[None])[0]
    if matrices.shape[1] > matrices.shape[2]:
        return orthogonalise(matrices.mT).mT
    x = matrices / (torch.linalg.vector_norm(matrices, dim=(1, 2), keepdim=True) + 1e-7)
    if x.is_cuda and torch.cuda.is_bf16_supported(including_emulation=False):
        x = x.bfloat16()
    for _ in range(5):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=-4.775, alpha=2.0315), x, beta=3.4445)
    return x.to(matrices.dtype)
