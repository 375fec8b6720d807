"""What a model, an optimizer or data will do that its author may not expect."""

import itertools
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.nn.parameter import is_lazy

from ..data.checksums import checksum
from ..utils import UserError, warn
from ..utils.console import note
from ..utils.seeds import reseed
from ..utils.weights import named_tensors
from .phases import OptimizerGroup


def check_model(task: nn.Module) -> None:
    if lazy := [name for name, tensor in named_tensors(task).items() if is_lazy(tensor)]:
        raise UserError(f"{lazy[0]} is lazy, and evaluating a batch did not reach it: call it once in build_model")
    if next(task.parameters(), None) is None:
        raise UserError(f"{type(task).__name__} has no parameters")
    trainable = [each for each in task.parameters() if each.requires_grad]
    if half := {each.dtype for each in trainable} & {torch.float16, torch.bfloat16}:
        kind = "bf16" if torch.bfloat16 in half else "fp16"
        note(f"small updates vanish in weights that are {kind}. Keep them in fp32, and set train.precision={kind}")
    if resting := _resting(task, ""):
        note(
            f"{resting[0]} trains in eval mode, so its dropout is off and its batch statistics are fixed: see .train()"
        )


def _resting(module: nn.Module, name: str) -> list[str]:
    """The largest parts that are in eval mode although they train, and that would act otherwise in training mode."""
    if module.training:
        return [found for own, child in module.named_children() for found in _resting(child, f"{name}.{own}")]
    is_trained = any(each.requires_grad for each in module.parameters())
    differs = any(not each.training and _acts_only_in_training(each) for each in module.modules())
    return [name[1:] or "the task"] if is_trained and differs else []


def _acts_only_in_training(module: nn.Module) -> bool:
    is_dropout = isinstance(module, nn.modules.dropout._DropoutNd) and module.p > 0
    return is_dropout or isinstance(module, nn.modules.batchnorm._BatchNorm)


def check_decay_all(phases: Iterable[OptimizerGroup]) -> None:
    for each in [optimizer for phase in phases for optimizer in phase.optimizers]:
        if each.defaults.get("weight_decay") and not all(group["weight_decay"] for group in each.param_groups):
            warn("train.decay_all does not reach the task's own optimizers: pass it to build_optimizer")


def warn_of_shared_examples(datasets: dict[str, Any]) -> None:
    """For datasets with `identities`, which gives each example as bytes. It looks at the first million of each."""
    found = {
        split: np.fromiter(map(hash, itertools.islice(each.identities(), 1_000_000)), np.int64)
        for split, each in datasets.items()
        if callable(getattr(each, "identities", None))
    }
    trained = found.pop("train", np.zeros(0, np.int64))
    has_few_kinds = len(np.unique(trained)) < len(trained) / 4  # then examples are alike by nature
    for split, own in found.items():
        if (count := np.isin(own, trained).sum()) and not has_few_kinds:
            warn(f"{count:,} of the {len(own):,} {split} examples are also in the training data, which flatters scores")


def sample_of(dataset: Any, split: str) -> dict[str, Any]:
    """A dataset's length, and a checksum of a few of its examples if they come the same each time."""

    def look(index: int) -> int:
        reseed(0)
        return checksum(dataset[index])

    if not (length := len(dataset)):
        return {"length": 0, "checksum": None}
    if len({look(0) for _ in range(6)}) > 1:  # so often that a coin flip shows too
        warn(
            f"the {split} dataset has its own generator: an example differs when it is fetched again under one seed. "
            "Workers would repeat its draws, and a resume replay them. Draw from torch, np.random or random themselves."
        )
        return {"length": length, "checksum": None}
    return {"length": length, "checksum": checksum([look((length - 1) * place // 7) for place in range(8)])}


def warn_of_other_examples(before: dict[str, Any], now: dict[str, Any]) -> None:
    for split, new in now.items():
        if (old := before.get(split, new)) != new:
            what = (
                f"{old['length']:,} examples, now {new['length']:,}"
                if old["length"] != new["length"]
                else "other examples"
            )
            warn(f"the {split} dataset has changed since the last launch: it had {what}. This is not the same run")
