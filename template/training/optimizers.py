"""Optimizers from the config, and several of them as one."""

import inspect
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from ..config.schema import Schedule
from ..utils import cosine_lr, wsd_lr
from ..utils.instantiation import build, resolve
from ..utils.schedules import Adjust
from ..utils.shards import shard_like


def build_optimizer(config: dict[str, Any], parameters: Iterable[Tensor]) -> torch.optim.Optimizer:
    """Biases and norm weights, which have fewer than two dimensions, get no weight decay."""
    trainable = [parameter for parameter in parameters if parameter.requires_grad]
    groups: list[dict[str, Any]] = [
        {"params": [parameter for parameter in trainable if parameter.ndim >= 2]},
        {"params": [parameter for parameter in trainable if parameter.ndim < 2], "weight_decay": 0.0},
    ]
    kind = resolve("optim", config["_target_"])
    fusable = kind in (torch.optim.AdamW, torch.optim.Adam, torch.optim.SGD) and not config.get("foreach")
    if fusable and all(parameter.is_floating_point() for parameter in trainable):
        config = {"fused": True, **config}
    return build("optim", config, [group for group in groups if group["params"]])


def _step_directly(optimizer: torch.optim.AdamW) -> bool:
    """Calls the fused kernel as `step` does, but without hooks and a tenth of a millisecond of Python.

    Returns False, having done nothing, on the first step and in any case but the plain one.
    """
    calls = []
    for group in optimizer.param_groups:
        params, states = group["params"], [optimizer.state[each] for each in group["params"]]
        grads = [each.grad for each in params]
        is_plain = group["fused"] and not group["amsgrad"] and len({each.dtype for each in params}) == 1
        if not (is_plain and all(states)) or any(grad is None for grad in grads):
            return False
        options = {name: group[name] for name in ("lr", "weight_decay", "eps", "amsgrad", "maximize")}
        means, squares, steps = ([state[name] for state in states] for name in ("exp_avg", "exp_avg_sq", "step"))
        calls.append(([params, grads, means, squares, [], steps], group["betas"], options))
    with torch.no_grad():
        torch._foreach_add_([step for tensors, _, _ in calls for step in tensors[-1]], 1)
        for tensors, (beta1, beta2), options in calls:
            torch._fused_adamw_(*tensors, beta1=beta1, beta2=beta2, **options)
    return True


class Optimizers:
    """A task's optimizers, stepped, scheduled and saved together."""

    def __init__(self, optimizers: list[torch.optim.Optimizer]) -> None:
        self.optimizers = optimizers

    @property
    def param_groups(self) -> list[dict[str, Any]]:
        return [group for optimizer in self.optimizers for group in optimizer.param_groups]

    @property
    def lr(self) -> float:
        return self.param_groups[0]["lr"]

    def schedule(self, config: Schedule, steps: int) -> Adjust:
        peaks = [group["lr"] for group in self.param_groups]
        warmup = round(config.warmup * steps if config.warmup < 1 else config.warmup)
        if config.kind == "wsd":
            return wsd_lr(self, peaks, warmup, steps, config.decay * steps, config.floor)
        return cosine_lr(self, peaks, warmup, steps, config.floor)

    def step(self) -> None:
        for optimizer in self.optimizers:
            if type(optimizer) is not torch.optim.AdamW or not _step_directly(optimizer):
                optimizer.step()

    def state_dict(self) -> dict[str, Any]:
        return {type(each).__name__ + f"-{index}": each.state_dict() for index, each in enumerate(self.optimizers)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for index, optimizer in enumerate(self.optimizers):
            saved, groups = state[type(optimizer).__name__ + f"-{index}"], optimizer.param_groups
            parameters = [parameter for group in groups for parameter in group["params"]]
            for position, values in saved["state"].items():
                like = parameters[position]
                values.update({key: shard_like(each, like) for key, each in values.items() if torch.is_tensor(each)})
            # Settings come from this launch's config; only what the optimizer itself put in a group is restored.
            settings = inspect.signature(type(optimizer)).parameters.keys() - {"params"}
            for saved_group, group in zip(saved["param_groups"], groups, strict=True):
                saved_group.update({key: group[key] for key in settings & group.keys()})
            optimizer.load_state_dict(saved)
