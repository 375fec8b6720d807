"""Muon (Jordan et al., 2024) in fp32. torch's own works in bf16, which many CPUs only emulate."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from ..utils.shards import shard_like, whole


class Muon(torch.optim.Optimizer):
    """Momentum, with each matrix's update replaced by the nearest orthogonal one."""

    def __init__(self, params: Iterable[Tensor], lr: float, momentum: float = 0.9, weight_decay: float = 0.0) -> None:
        super().__init__(params, {"lr": lr, "momentum": momentum, "weight_decay": weight_decay})
        if any(each.ndim != 2 for group in self.param_groups for each in group["params"]):
            raise ValueError("Muon takes only matrices: choose them in the task's `optimizers`")

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        for group in self.param_groups:
            for matrix in group["params"]:
                if matrix.grad is None:
                    continue
                state = self.state[matrix]
                if not state:
                    state["average"] = torch.zeros_like(matrix)
                state["average"].lerp_(matrix.grad, 1 - group["momentum"])
                update = orthogonalise(whole(matrix.grad.lerp(state["average"], group["momentum"])))
                rate = group["lr"] * max(1, matrix.shape[0] / matrix.shape[1]) ** 0.5
                matrix.mul_(1 - group["lr"] * group["weight_decay"]).sub_(shard_like(update, matrix), alpha=rate)


def orthogonalise(matrix: Tensor) -> Tensor:
    """Five Newton-Schulz steps, which bring every singular value near 1."""
    if matrix.shape[0] > matrix.shape[1]:
        return orthogonalise(matrix.T).T
    x = matrix / (matrix.norm() + 1e-7)
    for _ in range(5):
        gram = x @ x.T
        x = torch.addmm(x, torch.addmm(gram, gram, gram, beta=-4.775, alpha=2.0315), x, beta=3.4445)
    return x
