"""How much of a small table's target its other columns cannot explain."""

import torch
import torch.nn.functional as F
from torch import Tensor


def unexplained_share(inputs: Tensor, target: Tensor) -> float:
    """The leave-one-out error of kernel ridge regression, over that of guessing the mean."""
    x = inputs.double() / inputs.shape[1] ** 0.5
    y = target.double()[:, None] if target.is_floating_point() else F.one_hot(target).double()
    y = y - y.mean(0)
    kernel = x @ x.T + torch.exp(-torch.cdist(x, x).square())
    errors = []
    for ridge in (0.01, 0.1, 1, 10):
        inverse = torch.linalg.inv(kernel + ridge * torch.eye(len(x)))
        errors.append((inverse @ y / inverse.diagonal()[:, None]).square().sum())
    return float(min(errors) / y.square().sum().clamp(min=1e-12))
