"""Finds what a model, its data or its optimizer will do that their author may not expect."""

import itertools
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from ..console import note, warn
from ..errors import UserError
from ..model.modules import is_batch_norm, is_dropout, named_tensors
from ..step.best import BestScore, known_direction
from ..step.optimizers import PhaseOptimizer, torch_optimizers


def check_model(task: nn.Module) -> None:
    if lazy := [name for name, tensor in named_tensors(task).items() if is_lazy(tensor)]:
        raise UserError(f"{lazy[0]} is lazy, and evaluating a batch did not reach it: call it once in build_model")
    if next(task.parameters(), None) is None:
        raise UserError(f"{type(task).__name__} has no parameters")
    dtypes = {parameter.dtype for parameter in task.parameters() if parameter.requires_grad}
    if dtypes & {torch.float16, torch.bfloat16}:
        kind = "bf16" if torch.bfloat16 in dtypes else "fp16"
        note(f"small updates vanish in weights that are {kind}. Keep them in fp32, and set train.precision={kind}")
    if names := _trained_in_eval_mode(task, ""):
        note(f"{names[0]} trains in eval mode, so its dropout is off and its batch statistics are fixed: see .train()")


def _trained_in_eval_mode(module: nn.Module, path: str) -> list[str]:
    """Returns the largest such parts, of those that would act otherwise in training mode."""
    if module.training:
        children = module.named_children()
        return [found for name, child in children for found in _trained_in_eval_mode(child, f"{path}.{name}")]
    is_trained = any(parameter.requires_grad for parameter in module.parameters())
    would_differ = any(not part.training and (is_dropout(part) or is_batch_norm(part)) for part in module.modules())
    return [path[1:] or "the task"] if is_trained and would_differ else []


def check_best_metric(best: BestScore, mode: str, prefixes: list[str], names: list[str]) -> None:
    """Takes the splits, with and without _ema, and the metrics that evaluation may give for each."""
    best.require_among([f"{prefix}/{name}" for prefix in prefixes for name in names])
    if best.metric and mode == "auto" and known_direction(best.metric) is None:
        warn(
            f"the name {best.metric} does not say which way is better, so the {'highest' if best.higher else 'lowest'} "
            "value counts as best. Set checkpoint.best_mode to min or max."
        )


def check_decay_all(phases: Iterable[PhaseOptimizer]) -> None:
    for optimizer in torch_optimizers(phases):
        if optimizer.defaults.get("weight_decay") and not all(
            group["weight_decay"] for group in optimizer.param_groups
        ):
            warn("train.decay_all does not reach the task's own optimizers: pass it to build_optimizer")


class WatchedSection(dict[str, Any]):
    """A section of the config that knows whether anything has read it."""

    was_read = False

    def __getitem__(self, key: str) -> Any:
        self.was_read = True
        return super().__getitem__(key)

    def __iter__(self) -> Iterator[str]:
        return super().__iter__()  # with this, `**section` and `|` go through `__getitem__` too

    def get(self, key: str, default: Any = None) -> Any:
        return self[key] if key in self else default  # noqa: SIM401

    def items(self) -> Any:
        self.was_read = True
        return super().items()


def warn_of_unused_optim(section: WatchedSection, default: dict[str, Any]) -> None:
    if not section.was_read and (changed := [key for key, value in section.items() if default.get(key) != value]):
        warn(
            f"optim.{changed[0]} has no effect, as the task's `optimizers` does not read `optim:`. "
            "Build them by build_optimizer(self.config.optim, parameters), or read self.config.optim there"
        )


def warn_of_shared_examples(datasets: dict[str, Any]) -> None:
    """Looks at the first million examples of each dataset that has `identities`, which gives them as bytes."""
    hashes = {
        split: np.fromiter(map(hash, itertools.islice(dataset.identities(), 1_000_000)), np.int64)
        for split, dataset in datasets.items()
        if callable(getattr(dataset, "identities", None))
    }
    trained = hashes.pop("train", np.zeros(0, np.int64))
    has_few_kinds = len(np.unique(trained)) < len(trained) / 4  # then examples are alike by nature
    for split, own in hashes.items():
        if (count := np.isin(own, trained).sum()) and not has_few_kinds:
            warn(f"{count:,} of the {len(own):,} {split} examples are also in the training data, which flatters scores")


def warn_of_changed_buffers(before: dict[str, Tensor], now: dict[str, Tensor]) -> None:
    """Takes the buffers from before an evaluation and from after it."""
    changed = [name for name, old in before.items() if not old.nan_to_num().equal(now.get(name, old).nan_to_num())]
    if changed:
        warn(
            f"evaluation changes the buffer {min(changed)}, so eval.every may change what is learnt. "
            "Update it only `if self.training`"
        )
