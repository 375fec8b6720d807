"""A step of train.py against hand-written loops, on one thread."""

from collections import defaultdict
from statistics import median

from .measuring import print_table, python, train
from .peers import GPT_BATCH

# Name, loop and processes. Those that matter most are timed next to each other.
LOOPS = [
    ("forward and backward alone", "limit", 1),
    ("bare loop with fused AdamW", "fused", 1),
    ("bare loop: default AdamW, fixed clip, no EMA", "bare", 1),
    ("train.py, with AutoClip, EMA and logging", "ours", 1),
    ("stock Accelerate loop with a DataLoader", "accelerate", 1),
    ("bare loop in DistributedDataParallel, on two processes", "ddp", 2),
    ("train.py on two processes", "ours", 2),
]
WORK = {
    "mlp": (4000, []),
    "gpt": (100, ["--config=configs/lm.yaml", "task.muon_lr=null", "optim.lr=1e-3", f"train.batch_size={GPT_BATCH}"]),
}


def milliseconds_a_step(kind: str, loop: str, processes: int) -> float:
    steps, settings = WORK[kind]
    if loop == "ours":
        seconds = train(*settings, f"train.steps={steps}", threads=1, processes=processes)[0]["train_seconds"]
    else:
        seconds = python("-m", "benchmarks.peers", kind, loop, str(steps), threads=1, processes=processes)
    return float(seconds) / steps * 1e3


def run(repeats: int) -> None:
    times: dict[tuple[str, str, int], list[float]] = defaultdict(list)
    for _ in range(repeats):
        for kind in WORK:
            for _, loop, processes in LOOPS:
                times[kind, loop, processes].append(milliseconds_a_step(kind, loop, processes))

    rows = []
    for name, loop, processes in LOOPS:
        row = [name]
        for kind in WORK:
            # A shared machine's speed drifts, so a time is compared with the bare loop's of the same round.
            rounds = zip(times[kind, loop, processes], times[kind, "bare", 1], strict=True)
            ratios = [time / bare for time, bare in rounds]
            row.append(f"{median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})")
        rows.append([*row, *(median(times[kind, loop, processes]) for kind in WORK)])
    print_table(["loop", "MLP", "GPT", "MLP, ms", "GPT, ms"], rows)
