"""How far a run has come."""

import math
from typing import Any

TICKS = 10_000  # schedules see a time budget as so many steps


class RunProgress:
    def __init__(self, steps: int | None, time: float | None, total_examples: int | None, batch_size: int) -> None:
        """The budget is one of the first three."""
        self.time, self.total_examples, self.batch_size = time, total_examples, batch_size
        self.length = steps or (math.ceil(total_examples / batch_size) if total_examples else TICKS)
        self.step = self.examples = 0
        self.seconds = 0.0
        self.position: Any = None  # in the data
        self.last_done = 0.0  # `done` as the last step saw it

    @property
    def done(self) -> float:
        if self.time:
            return min(1.0, self.seconds / self.time)
        return min(1.0, self.examples / self.total_examples if self.total_examples else self.step / self.length)

    @property
    def tick(self) -> float:
        """The step, as schedules see it."""
        if self.time:
            return self.done * TICKS
        return self.examples / self.batch_size if self.total_examples else self.step

    def advance(self, batch: Any, seconds: float) -> None:
        self.last_done = self.done
        self.step, self.examples = self.step + 1, self.examples + batch.size
        self.position, self.seconds = batch.position, seconds

    def is_due(self, every: int | None) -> bool:
        return self.done == 1 or bool(every and self.step % every == 0)

    def seconds_until(self, every: int) -> float:
        """An estimate of the training time until something is due."""
        to_the_end = self.seconds * (1 - self.done) / self.done if self.done else math.inf
        return min(to_the_end, self.seconds / self.step * (-self.step % every))

    def state_dict(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in ("step", "examples", "seconds", "position", "done", "last_done")}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        vars(self).update({name: value for name, value in state.items() if name != "done"})
        # compat: begin
        if "last_done" not in state:
            self.last_done = self.done * (self.step - 1) / self.step
        # compat: end
