"""A step of train.py against hand-written loops, on one thread."""

from collections import defaultdict

from .measuring import print_table, python, train
from .peers import GPT_BATCH

PEERS = {
    "limit": "forward and backward alone",
    "bare": "bare loop: default AdamW, fixed clip, no EMA",
    "fused": "bare loop with fused AdamW",
    "accelerate": "stock Accelerate loop with a DataLoader",
    "ddp": "bare loop in DistributedDataParallel, on two processes",
}
WORK = {
    "mlp": (4000, []),
    "gpt": (100, ["--config=configs/lm.yaml", "task.muon_lr=null", "optim.lr=1e-3", f"train.batch_size={GPT_BATCH}"]),
}


def run(repeats: int) -> None:
    times: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    for _ in range(repeats):
        for kind, (steps, settings) in WORK.items():
            for loop, name in PEERS.items():
                words = ["-m", "benchmarks.peers", kind, loop, str(steps)]
                times[name][kind].append(float(python(*words, threads=1, processes=2 if loop == "ddp" else 1)))
            for processes, name in [(1, "train.py, with AutoClip, EMA and logging"), (2, "train.py on two processes")]:
                summary = train(*settings, f"train.steps={steps}", threads=1, processes=processes)[0]
                times[name][kind].append(summary["train_seconds"])
    rows = []
    for name, found in times.items():
        ratios = [min(found[kind]) / min(times[PEERS["bare"]][kind]) for kind in WORK]
        rows.append([name, *(f"{ratio:.2f}" for ratio in ratios), *(min(found[k]) / WORK[k][0] * 1e3 for k in WORK)])
    print_table(["loop", "MLP", "GPT", "MLP, ms", "GPT, ms"], rows)
