"""The trace that log.profile asks for."""

from collections.abc import Iterator
from pathlib import Path

import torch

from ..console import say
from ..data.batch import Batch
from ..ranks import is_main_process

UNPROFILED_STEPS = 5  # the first ones compile and fill caches


def profiled(batches: Iterator[Batch], steps: int, file: Path) -> Iterator[Batch]:
    """Passes the batches on, and writes a trace of what the loop does with `steps` of them, for Perfetto."""
    if not steps or not is_main_process():
        return batches

    def write(profiler: torch.profiler.profile) -> None:
        profiler.export_chrome_trace(str(file))
        say(f"wrote the profiler's trace to {file}")

    def watched() -> Iterator[Batch]:
        schedule = torch.profiler.schedule(wait=0, warmup=UNPROFILED_STEPS, active=steps, repeat=1)
        with torch.profiler.profile(schedule=schedule, on_trace_ready=write) as profiler:
            for _, batch in zip(range(UNPROFILED_STEPS + steps), batches, strict=False):
                yield batch
                profiler.step()
        yield from batches

    return watched()
