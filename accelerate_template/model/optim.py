"""Builds a torch optimizer from an `optim:` section."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from ..config.targets import build, resolve

ParamGroup = dict[str, Any]


def build_optimizer(config: dict[str, Any], parameters: Iterable[Tensor], decay_all: bool = False) -> Optimizer:
    """Builds an `optim:` section. Biases and norm weights get no weight decay, unless `decay_all`.

    Frozen parameters are included: torch skips them for as long as they have no gradient.
    """
    parameters = [weight for weight in parameters if weight.is_floating_point() or weight.is_complex()]
    matrices: ParamGroup = {"params": [weight for weight in parameters if weight.ndim >= 2]}
    vectors: ParamGroup = {"params": [weight for weight in parameters if weight.ndim < 2]}
    if not decay_all:
        vectors["weight_decay"] = 0.0
    is_adam = resolve("optim._target_", config["_target_"]) in (torch.optim.AdamW, torch.optim.Adam)
    if is_adam and not config.get("foreach") and all(weight.is_floating_point() for weight in parameters):
        config = {"fused": True, **config}
    return build("optim", config, [group for group in (matrices, vectors) if group["params"]])
