"""A step of train.py against hand-written loops, on one thread."""

import tempfile
from statistics import median

from .measuring import print_table, python

# Name, loop and processes. The bare loop against itself shows the method's error.
LOOPS = [
    ("forward and backward alone", "limit", 1),
    ("bare loop with fused AdamW", "fused", 1),
    ("bare loop: default AdamW, fixed clip, no EMA", "bare", 1),
    ("train.py, with AutoClip, EMA and logging", "ours", 1),
    ("stock Accelerate loop with a DataLoader", "accelerate", 1),
    ("bare loop in DistributedDataParallel, on two processes", "ddp", 2),
    ("train.py on two processes", "ours", 2),
]


def milliseconds_beside_bare(kind: str, loop: str, processes: int) -> tuple[float, float]:
    with tempfile.TemporaryDirectory() as folder:
        printed = python("-m", "benchmarks.turns", kind, loop, folder, threads=1, processes=processes)
    own, bare = map(float, printed.split()[-2:])
    return own, bare


def run(repeats: int) -> None:
    rows = []
    for name, loop, processes in LOOPS:
        shown, times = [], []
        for kind in ("mlp", "gpt"):
            rounds = [milliseconds_beside_bare(kind, loop, processes) for _ in range(repeats)]
            ratios = [own / bare for own, bare in rounds]
            shown.append(f"{median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})")
            times.append(median(own for own, _ in rounds))
        rows.append([name, *shown, *times])
    print_table(["loop", "MLP", "GPT", "MLP, ms", "GPT, ms"], rows)
