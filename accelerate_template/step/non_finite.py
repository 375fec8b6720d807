"""Steps that are not finite, and fp16's loss scale."""

import math
from typing import Any

from ..console import note, warn
from ..errors import RunError

FIRST_SCALE, GROWTH_INTERVAL = 65536.0, 2000  # as in torch's GradScaler


class Diverged(RunError):
    """Too many steps in a row were not finite."""

    first_step = 0  # of those


class NonFiniteGuard:
    """Deals with steps that are not finite: moves fp16's loss scale, and gives up after too many."""

    def __init__(self, fp16: bool, max_bad_steps: int) -> None:
        self.fp16, self.max_bad_steps = fp16, max_bad_steps
        self.loss_scale = FIRST_SCALE if fp16 else 1.0
        self.good_steps = 0  # in a row
        self.bad_phases: dict[str, int] = {}  # and for how many steps in a row

    @property
    def bad_steps(self) -> int:
        return max(self.bad_phases.values(), default=0)

    def update(
        self, finite: bool, loss_is_finite: bool, step: int, phase: str | None = None, items_per_example: float = 1
    ) -> None:
        key = phase or ""
        if finite:
            self.good_steps += 1
            self.bad_phases.pop(key, None)
            if self.fp16 and self.good_steps % GROWTH_INTERVAL == 0:
                self.loss_scale *= 2
            return
        self.good_steps = 0
        if self.fp16 and loss_is_finite and self.loss_scale > 2**-10:  # a routine overflow
            return self._lower_scale(step, items_per_example)
        self.bad_phases[key] = self.bad_phases.get(key, 0) + 1
        what = ("gradient" if loss_is_finite else "loss") + (f" of {phase}" if phase else "")
        if self.bad_steps >= self.max_bad_steps:
            error = Diverged(
                f"the {what} was not finite for {self.bad_steps} steps in a row, up to step {step + 1}. "
                "Checkpoints from before are intact. Try a lower optim.lr."
            )
            error.first_step = max(1, step + 2 - self.bad_steps)
            raise error
        warn(f"step {step + 1}: the {what} is not finite, so the update is skipped. run.replay={step + 1} shows why")

    def _lower_scale(self, step: int, items_per_example: float) -> None:
        """The first scale is meant for a mean, but multiplies a loss that is summed over an example's items."""
        if self.loss_scale == FIRST_SCALE:
            note(f"step {step + 1} overflowed fp16 and is skipped. That is routine, and lowers the loss scale")
            self.loss_scale /= 2 ** max(0, math.ceil(math.log2(items_per_example))) if step == 0 else 1
        self.loss_scale /= 2

    def state_dict(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in ("fp16", "loss_scale", "good_steps", "bad_phases")}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.good_steps, self.bad_phases = state["good_steps"], state["bad_phases"]
        if self.fp16 and state["fp16"]:
            self.loss_scale = state["loss_scale"]
