"""Fits an optimizer's saved state to the optimizer of this launch."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from ..model.frozen import frozen_tensors
from ..model.modules import map_leaves, tensors_in
from ..model.optim import ParamGroup


def places_of_copies(optimizer: Optimizer, task: nn.Module) -> list[int]:
    copies = set(map(id, frozen_tensors(task, of_copies=True).values()))
    return [place for place, weight in enumerate(parameters_of(optimizer)) if id(weight) in copies]


def fit_to_copies(saved: dict[str, Any], optimizer: Optimizer, copies: list[int]) -> None:
    """State goes by position, and a frozen copy that has come or gone moves the other parameters."""
    count, saved_count = len(parameters_of(optimizer)), sum(len(group["params"]) for group in saved["param_groups"])
    ours, theirs = sorted({*range(count)} - {*copies}), sorted({*range(saved_count)} - {*saved.pop("copies", [])})
    if count != saved_count and len(ours) == len(theirs):
        moved = dict(zip(theirs, ours, strict=True))
        saved["state"] = {moved[place]: state for place, state in saved["state"].items()}
        saved["weight_types"] = []
        for group, own in zip(saved["param_groups"], optimizer.state_dict()["param_groups"], strict=True):
            group["params"] = own["params"]


def undo_casts(loaded: dict[str, Any], saved: dict[str, Any], device: torch.device) -> None:
    """torch gives all of a parameter's state that parameter's type, and takes text and arrays for sequences."""
    for key in loaded.keys() & saved.keys() - {"step"}:
        was, now = ([tensor.dtype for tensor in tensors_in(state[key])] for state in (saved, loaded))
        if was != now or not was:
            loaded[key] = map_leaves(Tensor, lambda tensor: tensor.to(device), saved[key])


def take_changed_settings(saved: ParamGroup, fresh: ParamGroup, was_scheduled: bool) -> None:
    """A setting that this launch's config changes wins over the saved one, which the task may have moved."""
    before, now, rate = saved.get(FIRST, {}), fresh[FIRST], saved.get("lr")
    changed = {name: value for name, value in now.items() if name not in before or before[name] != value}
    saved.update(changed, **{FIRST: now})
    if was_scheduled:  # the saved rate was our schedule's, which may be off now
        saved["lr"] = now["lr"]
    elif "lr" in changed and before.get("lr") and now["lr"] is not None:  # the task's own schedule goes on, scaled
        saved["lr"] = rate * now["lr"] / before["lr"]
        saved.update({name: value for name, value in fresh.items() if name.endswith("_lr")})
    saved.pop(LAST_RATE, None)


def parameters_of(optimizer: Optimizer) -> list[Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


# Keys of ours in a parameter group: its settings when we first saw it, and its rate when we last did.
FIRST, LAST_RATE = "first_settings", "last_lr"
