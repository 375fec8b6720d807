"""An optimizer from the `optim:` section."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from .utils.instantiation import build, resolve


def build_optimizer(
    config: dict[str, Any], parameters: Iterable[Tensor], decay_all: bool = False
) -> torch.optim.Optimizer:
    """Biases and norm weights, which have fewer than two dimensions, get no weight decay unless `decay_all`.

    Frozen parameters are included: torch skips them for as long as they have no gradient.
    """
    parameters = [each for each in parameters if each.is_floating_point() or each.is_complex()]
    groups: list[dict[str, Any]] = [
        {"params": [each for each in parameters if each.ndim >= 2]},
        {"params": [each for each in parameters if each.ndim < 2], **({} if decay_all else {"weight_decay": 0.0})},
    ]
    is_adam = resolve("optim", config["_target_"]) in (torch.optim.AdamW, torch.optim.Adam)
    if is_adam and not config.get("foreach") and all(each.is_floating_point() for each in parameters):
        config = {"fused": True, **config}
    return build("optim", config, [group for group in groups if group["params"]])
