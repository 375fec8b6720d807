"""A step on two processes whose link is as slow as their compute, beside torch's DistributedDataParallel.

It needs root, to limit the loopback device of a network namespace of its own.
`python -m benchmarks.slow_link ddp|alone` is the peer, which prints the seconds of its steps.
"""

import json
import os
import statistics
import subprocess
import sys
import time
from typing import Any

import torch
from torch import Tensor, nn

from .measuring import ROOT, print_table, python, step_seconds, train
from accelerate_template import Arrays, Mean, Task

WIDTH, LAYERS, BATCH, STEPS = 1024, 12, 1536, 10
OURS = {
    "train.py": [],
    "train.py, reduce_dtype=bf16": ["distributed.reduce_dtype=bf16"],
    "train.py, overlap=false": ["distributed.overlap=false"],
}


def network() -> nn.Module:
    layers = [layer for _ in range(LAYERS) for layer in (nn.Linear(WIDTH, WIDTH), nn.LayerNorm(WIDTH), nn.ReLU())]
    return nn.Sequential(*layers)


class Deep(Task):
    def build_model(self, **arguments: Any) -> nn.Module:
        return network()

    def dataset(self, split: str) -> Arrays:
        return Arrays(x=torch.randn(BATCH, WIDTH))

    def forward(self, batch: dict[str, Tensor]) -> dict[str, Mean]:
        return {"loss": Mean.of(self.model(batch["x"]).square().mean(1))}


def peer(uses_ddp: bool) -> None:
    torch.distributed.init_process_group("gloo")
    model = nn.parallel.DistributedDataParallel(network()) if uses_ddp else network()
    optimizer, inputs, times = (
        torch.optim.AdamW(model.parameters(), 1e-4, fused=True),
        torch.randn(BATCH // 2, WIDTH),
        [],
    )
    for _ in range(STEPS):
        start = time.perf_counter()
        optimizer.zero_grad()
        model(inputs).square().mean().backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        times.append(time.perf_counter() - start)
    torch.distributed.barrier()
    if torch.distributed.get_rank() == 0:
        print(json.dumps(times), flush=True)
    os._exit(0)  # gloo's threads can abort an orderly exit


def peer_seconds(kind: str) -> float:
    return statistics.median(json.loads(python("-m", "benchmarks.slow_link", kind, threads=1, processes=2))[2:])


def compare(repeats: int) -> None:
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
    compute = peer_seconds("alone")
    bits = 2 * 8 * sum(weight.nbytes for weight in network().parameters())  # both processes send over the one device
    limit = f"tc qdisc add dev lo root tbf rate {bits / compute:.0f}bit burst 1mb latency 2s"
    subprocess.run(limit.split(), check=True)
    settings = ["task._target_=benchmarks.slow_link.Deep", "data.path=null", "eval.splits=[]", "ema.decay=null"]
    settings += [f"train.steps={STEPS}", f"train.batch_size={BATCH}", "optim.lr=1e-4", "log.every=1"]
    times: dict[str, list[float]] = {name: [] for name in ["torch's DDP", *OURS]}
    for _ in range(repeats):
        times["torch's DDP"].append(peer_seconds("ddp"))
        for name, more in OURS.items():
            times[name].append(step_seconds(train(*settings, *more, threads=1, processes=2)[1]))
    print(f"A step without the link takes {compute:.2f} s, and the link has {bits / compute / 1e6:,.0f} Mbit/s.")
    rows = [[name, min(seconds), min(seconds) / min(times["torch's DDP"])] for name, seconds in times.items()]
    print_table(["loop", "seconds a step", "over torch's DDP"], rows)


def run(repeats: int) -> None:
    subprocess.run(
        ["unshare", "--net", sys.executable, "-m", "benchmarks.slow_link", str(repeats)], cwd=ROOT, check=True
    )


if __name__ == "__main__":
    compare(int(sys.argv[1])) if sys.argv[1].isdigit() else peer(sys.argv[1] == "ddp")
