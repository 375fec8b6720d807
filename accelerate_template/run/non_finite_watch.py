"""Finds the first module whose output is not finite."""

import functools
import itertools

from torch import nn

from ..data.batch import Batch
from ..distributed.group import all_gather_object
from ..model.modules import tensors_in


class NonFiniteWatch:
    """Notes each module whose output is not finite, in order, until it is closed."""

    def __init__(self, task: nn.Module) -> None:
        self.found: list[str] = []
        self._hooks = [
            module.register_forward_hook(functools.partial(self._see, name)) for name, module in task.named_modules()
        ]

    def begin(self, batch: Batch) -> None:
        self.found = [] if _is_finite([part.data for part in batch.parts]) else ["the batch itself"]

    def first(self) -> str | None:
        """Collective."""
        return next(itertools.chain(*all_gather_object(self.found)), None)

    def close(self) -> None:
        for hook in self._hooks:
            hook.remove()

    def _see(self, name: str, module: nn.Module, _inputs: object, output: object) -> None:
        if not _is_finite(output):
            self.found.append(f"the output of {name or 'forward'} ({type(module).__name__})")


def _is_finite(value: object) -> bool:
    return all(tensor.to_dense().isfinite().all() for tensor in tensors_in(value))
