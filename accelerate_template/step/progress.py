"""How far a run has come through its budget."""

import math
from typing import Any

from ..data.batch import Batch
from ..data.datasets import RolloutFeed

TICKS = 10_000  # schedules see a time budget as so many steps


class Progress:
    """The budget is a number of steps, of seconds, of examples, or the limit of the rollouts."""

    def __init__(
        self,
        steps: int | None,
        time: float | None,
        total_examples: int | None,
        batch_size: int,
        rollouts: RolloutFeed | None = None,
    ) -> None:
        self.time, self.total_examples, self.batch_size, self.rollouts = time, total_examples, batch_size, rollouts
        epoch_steps = total_examples and math.ceil(total_examples / batch_size)
        self.length: int = steps or epoch_steps or (rollouts and rollouts.limit) or TICKS  # as schedules see it
        self.step = self.examples = 0
        self.seconds = 0.0
        self.position: Any = None  # in data without an end
        self.last_done = 0.0  # `done` as the last step saw it
        self.is_pending = False  # the last step is counted, but not yet evaluated, logged and saved

    @property
    def done(self) -> float:
        """The fraction of training that has passed."""
        if self.time:
            share = self.seconds / self.time
        elif self.total_examples:
            share = self.examples / self.total_examples
        else:
            share = (self.rollouts.finished if self.rollouts and self.rollouts.limit else self.step) / self.length
        return share if share < 1 else 1.0

    @property
    def tick(self) -> float:
        """The step as schedules see it, from 0 to `length`."""
        if self.time:
            return self.done * TICKS
        if self.rollouts and self.rollouts.limit:
            return self.rollouts.finished
        return self.examples / self.batch_size if self.total_examples else self.step

    def advance(self, batch: Batch, seconds: float) -> None:
        self.last_done = self.done
        self.step, self.examples = self.step + 1, self.examples + batch.size
        self.position, self.seconds = batch.position, seconds
        if self.rollouts:
            self.rollouts.advance(batch.size)

    def is_due(self, every: int | None) -> bool:
        """Tells whether this step is a multiple of `every`, or the budget's last."""
        return bool(every and self.step % every == 0) or self.done == 1

    def seconds_until(self, every: int) -> float:
        """Estimates the training time until something is next due."""
        to_the_end = self.seconds * (1 - self.done) / self.done if self.done else math.inf
        steps_left = -self.step % every
        return min(to_the_end, self.seconds / self.step * steps_left)

    def state_dict(self) -> dict[str, Any]:
        names = ("step", "examples", "seconds", "position", "done", "last_done", "is_pending")
        return {name: getattr(self, name) for name in names}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        vars(self).update({name: value for name, value in state.items() if name != "done"})
        if state["last_done"] is None:
            self.last_done = self.done * (self.step - 1) / self.step
