"""A timer for training alone."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

import torch


class GlobalTimer:
    """A stopwatch that waits for queued GPU work when it starts or pauses, so that the work is charged rightly."""

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self._total = 0.0
        self._since: float | None = None

    @property
    def running(self) -> bool:
        return self._since is not None

    def resume(self) -> None:
        if not self.running:
            _synchronize()
            self._since = time.perf_counter()

    start = resume

    def pause(self) -> None:
        if self.running:
            _synchronize()
            self._total, self._since = self.get_time(), None

    def get_time(self) -> float:
        return self._total + (0.0 if self._since is None else time.perf_counter() - self._since)

    def state_dict(self) -> dict[str, float]:
        return {"seconds": self.get_time()}

    def load_state_dict(self, state: dict[str, float]) -> None:
        self._total, self._since = state["seconds"], time.perf_counter() if self.running else None


@contextmanager
def exclude_from_timer(timer: GlobalTimer) -> Iterator[None]:
    """A context manager and decorator that pauses the timer, and leaves it as it found it."""
    was_running = timer.running
    timer.pause()
    try:
        yield
    finally:
        timer.resume() if was_running else timer.pause()


def _synchronize() -> None:
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    elif torch.backends.mps.is_available():
        torch.mps.synchronize()
