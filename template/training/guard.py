"""Deals with steps that are not finite: fp16's loss scale, and giving up after too many."""

from typing import Any

from ..utils import RunError, warn

FIRST_SCALE, GROWTH_INTERVAL = 65536.0, 2000  # as in torch's GradScaler


class Guard:
    def __init__(self, fp16: bool, max_bad_steps: int) -> None:
        self.fp16, self.max_bad_steps = fp16, max_bad_steps
        self.loss_scale = FIRST_SCALE if fp16 else 1.0
        self.good_steps = 0  # in a row
        self.bad_phases: dict[str, int] = {}  # and for how many steps in a row

    @property
    def bad_steps(self) -> int:
        return max(self.bad_phases.values(), default=0)

    def keep_score(self, finite: bool, loss_is_finite: bool, step: int, phase: str = "") -> None:
        if finite:
            self.good_steps += 1
            self.bad_phases.pop(phase, None)
            if self.fp16 and self.good_steps % GROWTH_INTERVAL == 0:
                self.loss_scale *= 2
            return
        self.good_steps = 0
        if self.fp16 and loss_is_finite and self.loss_scale > 2**-10:  # a routine overflow
            self.loss_scale /= 2
            return
        self.bad_phases[phase] = self.bad_phases.get(phase, 0) + 1
        what = ("gradient" if loss_is_finite else "loss") + (f" of {phase}" if phase else "")
        if self.bad_steps >= self.max_bad_steps:
            raise RunError(
                f"the {what} was not finite for {self.bad_steps} steps in a row, up to step {step + 1}. Checkpoints "
                "from before are intact. Try a lower optim.lr, or look for the cause with train.overfit=true."
            )
        warn(f"step {step + 1}: the {what} is not finite, so the update is skipped")

    def state_dict(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in ("fp16", "loss_scale", "good_steps", "bad_phases")}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        # compat: begin
        state.setdefault("bad_phases", {"": state.get("bad_steps", 0)})
        state.setdefault("fp16", state["loss_scale"] != 1)
        # compat: end
        self.good_steps, self.bad_phases = state["good_steps"], state["bad_phases"]
        if self.fp16 and state["fp16"]:
            self.loss_scale = state["loss_scale"]
