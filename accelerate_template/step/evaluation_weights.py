"""The weights to evaluate, where an optimizer trains at another point."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager

from torch import Tensor, nn

from ..model.frozen import preserving
from ..model.modules import plain_name
from .optimizers import PhaseOptimizer, optimizers_with_modes


@contextmanager
def evaluation_weights(task: nn.Module, phases: Iterable[PhaseOptimizer]) -> Iterator[bool]:
    """Gives the task the weights to evaluate or export, and tells whether they differ from those that it trains."""
    optimizers = optimizers_with_modes(phases)
    with preserving(task, task.named_parameters() if optimizers else ()):  # their own way back rounds
        for optimizer in optimizers:
            optimizer.eval()
        try:
            yield bool(optimizers)
        finally:
            for optimizer in optimizers:
                optimizer.train()


class EvaluationWeights:
    """For checkpoints: the weights that evaluation saw, where an optimizer trains at another point."""

    def __init__(self, task: nn.Module, phases: Sequence[PhaseOptimizer]) -> None:
        self.task, self.phases = task, phases

    def state_dict(self) -> dict[str, Tensor]:
        with evaluation_weights(self.task, self.phases) as differ:
            parameters = self.task.named_parameters() if differ else ()
            return {plain_name(name): parameter.detach().clone() for name, parameter in parameters}

    def load_state_dict(self, state: dict[str, Tensor]) -> None:
        """Training does not need them."""
