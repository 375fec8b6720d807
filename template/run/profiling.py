"""A profiler trace of a few steps, for Perfetto or chrome://tracing."""

from collections.abc import Iterator
from pathlib import Path
from typing import TypeVar

import torch

from ..utils import is_main_process, say
from .claims import require_own

T = TypeVar("T")
SKIPPED = 5  # the first steps compile and fill caches


def profiled(batches: Iterator[T], steps: int, file: Path) -> Iterator[T]:
    """Passes the batches on, and records what the loop does with `steps` of them."""
    if not steps or not is_main_process():
        return batches

    def write(profiler: torch.profiler.profile) -> None:
        require_own(file.parent)
        profiler.export_chrome_trace(str(file))
        say(f"wrote the profiler's trace to {file}")

    def watched() -> Iterator[T]:
        schedule = torch.profiler.schedule(wait=0, warmup=SKIPPED, active=steps, repeat=1)
        with torch.profiler.profile(schedule=schedule, on_trace_ready=write) as profiler:
            for _, batch in zip(range(SKIPPED + steps), batches, strict=False):
                yield batch
                profiler.step()
        yield from batches

    return watched()
