"""Switches a task between training and evaluation through `train()`, and keeps what it holds in eval mode."""

from collections.abc import Iterator
from contextlib import contextmanager

from torch import nn

from ..utils.weights import keeping
from .sharding import reshard


def begin_training(task: nn.Module) -> None:
    """Lets an overridden `train()` act, as a plain loop's first call of it would."""
    before = [(module, module.training) for module in task.modules()]
    task.train()
    _set_modes([(module, mode and module.training) for module, mode in before])


@contextmanager
def eval_mode(task: nn.Module) -> Iterator[None]:
    modes = [(module, module.training) for module in task.modules()]
    # An overridden `train()` may merge weights and part them again, which rounds.
    is_overridden = any(type(module).train is not nn.Module.train for module, _ in modes)
    with keeping(task, task.named_parameters() if is_overridden else ()):
        task.eval()
        try:
            yield
        finally:
            reshard(task)
            _set_modes(modes)


def _set_modes(modes: list[tuple[nn.Module, bool]]) -> None:
    for module, mode in modes:  # parents come first
        if module.training != mode:
            module.train(mode)
