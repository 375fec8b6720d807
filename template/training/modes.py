"""Switches a task between training and evaluation through `train()`, and keeps what it holds in eval mode."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import nn

from ..utils.weights import keeping, plain_name
from .sharding import reshard


def begin_training(task: nn.Module) -> None:
    """Lets an overridden `train()` act, as a plain loop's first call of it would."""
    before = [(module, module.training) for module in task.modules()]
    for module, mode in before:
        if mode and module.training and _has_own_train(module):
            module.train()
    _set_modes([(module, mode and module.training) for module, mode in before])


@contextmanager
def eval_mode(task: nn.Module) -> Iterator[None]:
    modes = [(module, module.training) for module in task.modules()]
    # An overridden `train()` may merge weights and part them again, which rounds.
    is_overridden = any(_has_own_train(module) for module, _ in modes)
    with keeping(task, task.named_parameters() if is_overridden else ()):
        task.eval()
        try:
            yield
        finally:
            reshard(task)
            _set_modes(modes)


def _set_modes(modes: list[tuple[nn.Module, bool]]) -> None:
    for module, mode in modes:  # parents come first
        if module.training != mode and _has_own_train(module):
            module.train(mode)
        elif module.training != mode:  # all that torch's `train` does, but for switching the children there and back
            module.training = mode


def _has_own_train(module: nn.Module) -> bool:
    return type(module).train is not nn.Module.train or "train" in vars(module)


class Switches:
    """What a task has frozen, unfrozen or put in another mode since it was built, so that a resume has it too."""

    def __init__(self, task: nn.Module) -> None:
        self.task = task
        self.as_built = self._now()

    def _now(self) -> dict[str, dict[str, bool]]:
        trainable = {plain_name(name): each.requires_grad for name, each in self.task.named_parameters()}
        return {
            "requires_grad": trainable,
            "training": {name: each.training for name, each in self.task.named_modules()},
        }

    def state_dict(self) -> dict[str, Any]:
        return {
            kind: {name: flag for name, flag in flags.items() if flag != self.as_built[kind].get(name)}
            for kind, flags in self._now().items()
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        trainable, modes = (self.as_built[kind] | state[kind] for kind in ("requires_grad", "training"))
        _set_modes([(each, modes.get(name, each.training)) for name, each in self.task.named_modules()])
        for name, each in self.task.named_parameters():
            each.requires_grad_(trainable.get(plain_name(name), each.requires_grad))
