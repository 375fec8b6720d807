"""Switches a task between training and evaluation, and keeps the modes that it has set itself."""

from collections.abc import Iterator
from contextlib import contextmanager

from torch import nn

from ..distributed.fsdp import reshard
from .frozen import preserving
from .modules import plain_name


def begin_training(task: nn.Module) -> None:
    """Lets an overridden `train()` act, as a plain loop's first call would. What is in eval mode stays so."""
    modes = [(module, module.training) for module in task.modules()]
    for module, was_training in modes:
        if was_training and module.training and _has_own_train(module):
            module.train()
    _set_modes([(module, was_training and module.training) for module, was_training in modes])


@contextmanager
def eval_mode(task: nn.Module) -> Iterator[None]:
    """Puts the task in eval mode, and afterwards gives each module its own mode back."""
    modes = [(module, module.training) for module in task.modules()]
    # An overridden `train()` may merge weights and part them again, which rounds.
    is_overridden = any(_has_own_train(module) for module, _ in modes)
    with preserving(task, task.named_parameters() if is_overridden else ()):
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
    """For checkpoints: what a task has frozen, unfrozen or put in another mode since it was built."""

    def __init__(self, task: nn.Module) -> None:
        self.task = task
        self.as_built = self._flags()

    def _flags(self) -> dict[str, dict[str, bool]]:
        return {
            "requires_grad": {plain_name(name): weight.requires_grad for name, weight in self.task.named_parameters()},
            "training": {name: module.training for name, module in self.task.named_modules()},
        }

    def state_dict(self) -> dict[str, dict[str, bool]]:
        return {
            kind: {name: flag for name, flag in flags.items() if flag != self.as_built[kind].get(name)}
            for kind, flags in self._flags().items()
        }

    def load_state_dict(self, state: dict[str, dict[str, bool]]) -> None:
        modes = self.as_built["training"] | state["training"]
        _set_modes([(module, modes.get(name, module.training)) for name, module in self.task.named_modules()])
        trainable = self.as_built["requires_grad"] | state["requires_grad"]
        for name, parameter in self.task.named_parameters():
            parameter.requires_grad_(trainable.get(plain_name(name), parameter.requires_grad))
