"""Costs that must not grow with the history, the step, the model or the data."""

import functools
import subprocess
import sys
import tempfile
import time
import timeit
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
import psutil
import torch

from template.utils import AutoGradClipper

from .measuring import QUIET, ROOT, print_table, python
from accelerate_template import load_config
from accelerate_template.data.loader import Start
from accelerate_template.log.logger import parse_row
from accelerate_template.step.splits import training_loader
from accelerate_template.store.checkpointer import Checkpointer
from accelerate_template.store.storage import Storage
from accelerate_template.task import build_task

HEADER = ["what", "this", "against", "ratio"]


def compare(what: str, this: float, against: float) -> list[Any]:
    return [what, this, against, this / against]


def autoclip() -> list[list[Any]]:
    task = build_task(load_config())
    for parameter in task.parameters():
        parameter.grad = torch.randn_like(parameter)
    norms, clippers = np.random.default_rng(0).lognormal(size=1_010_000), []
    for length in (1_000_000, 1000):
        clippers.append(AutoGradClipper(task, 10, length))
        clippers[-1].load_state_dict({"history": torch.tensor(norms[:length])})

    def step(clipper: AutoGradClipper, norm: float) -> None:
        clipper.parameters[0].grad.fill_(norm)  # type: ignore[union-attr]
        clipper.clip_gradients()

    def cost(clipper: AutoGradClipper, fresh: np.ndarray) -> float:
        return timeit.timeit(lambda: [step(clipper, norm) for norm in fresh], number=1) / len(fresh) * 1e6  # type: ignore[func-returns-value]

    rounds = [[cost(clipper, fresh) for clipper in clippers] for fresh in np.split(norms[1_000_000:], 10)]
    long, short = np.min(rounds, 0).tolist()
    history = norms[:1_000_000].tolist()
    sort = min(timeit.repeat(lambda: np.percentile(history, 10), number=1, repeat=3)) * 1e6
    return [
        compare("AutoClip with a million norms against a thousand, µs", long, short),
        compare("numpy.percentile on a million against AutoClip, µs", sort, long),
    ]


def late_batch() -> list[list[Any]]:
    task, cpu = build_task(config := load_config()), torch.device("cpu")
    dataset = task.dataset("train")

    def cost(step: int) -> float:
        fresh = [training_loader(task, dataset, config.train, config.data, config.seed, cpu)[0] for _ in range(20)]
        loaders = [loader.load(cpu, Start(step, step * 64)) for loader in fresh]
        return min(timeit.timeit(functools.partial(next, loader), number=1) for loader in loaders) * 1e6

    return [compare("first batch at step 1,000,000 against step 100, µs", cost(1_000_000), cost(100))]


def _time_saves(parts: dict[str, Any]) -> tuple[float, float]:
    """The least stall of training, and the least time for the whole save."""
    stalls, saves = [], []
    with tempfile.TemporaryDirectory(dir=ROOT) as folder:
        Path(folder, "metrics.jsonl").touch()
        checkpoints = Checkpointer(
            Storage(Path(folder)), lambda: {name: parts[name].state_dict() for name in parts}, keep=1
        )
        for step in range(3):
            start = time.perf_counter()
            checkpoints.save(step, latest=True, best=False)
            stall = (now := time.perf_counter()) - start
            while checkpoints.writing and not checkpoints.writing.done():  # the writer may hold up Python, too
                time.sleep(0.001)
                gap, now = time.perf_counter() - now, time.perf_counter()
                stall += gap if gap > 0.01 else 0
            stalls.append(stall)
            saves.append(now - start)
    return min(stalls), min(saves)


def checkpoint_stall() -> list[list[Any]]:
    model = torch.nn.Sequential(*(torch.nn.Linear(1607, 1607) for _ in range(48)))  # 124M parameters
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    model(torch.ones(1607)).sum().backward()
    optimizer.step()
    times = _time_saves({"task": model, "optimizer": optimizer})
    return [compare("stall against the whole save of 124M parameters with AdamW, s", *times)]


def replay_buffer_stall() -> list[list[Any]]:
    sizes = {"state": 17, "action": 6, "reward": 1, "after": 17, "goes_on": 1}
    memory = {name: np.ones((1_000_000, size), np.float32) for name, size in sizes.items()}
    copying = min(timeit.repeat(lambda: [column.copy() for column in memory.values()], number=1, repeat=3))
    stall, _ = _time_saves({"data": SimpleNamespace(state_dict=lambda: memory)})
    return [compare("stall for a replay buffer of a million transitions against copying it, s", stall, copying)]


def start_up() -> list[list[Any]]:
    def first_step() -> float:
        with tempfile.TemporaryDirectory() as run:
            start, words = time.perf_counter(), [sys.executable, "train.py", *QUIET, "log.every=1", "train.steps=9"]
            with subprocess.Popen([*words, f"run.dir={run}"], cwd=ROOT, stdout=subprocess.PIPE) as process:
                lines = [(line, time.perf_counter()) for line in process.stdout or []]
        return next(moment for line, moment in lines if line.startswith(b"step 1 ")) - start

    def imports() -> float:
        start = time.time()
        return float(python("-c", "import torch, accelerate, datasets, time; print(time.time())")) - start

    ours, theirs = np.min([(first_step(), imports()) for _ in range(4)], 0).tolist()
    return [compare("start to first step against importing torch, accelerate and datasets, s", ours, theirs)]


def watched(run: Path, *settings: str) -> list[tuple[float, float]]:
    """A run's resident memory in MB, and how much of it is not mapped files, each tenth of a second."""
    samples = []
    words = [sys.executable, "train.py", *QUIET, *settings, f"run.dir={run}"]
    process = psutil.Popen(words, cwd=ROOT, stdout=subprocess.DEVNULL)
    while process.poll() is None:
        memory = process.memory_info()
        samples.append((memory.rss / 1e6, (memory.rss - getattr(memory, "shared", 0)) / 1e6))
        time.sleep(0.1)
    return samples


def million_steps() -> None:
    with tempfile.TemporaryDirectory() as folder:
        memory = watched(Path(folder), "train.steps=1000000", "model.width=8", "model.depth=1", "log.every=1000")
        lines = [parse_row(line) or {} for line in Path(folder, "metrics.jsonl").read_bytes().splitlines()]
    steps = np.diff([line["train_seconds"] for line in lines])
    rows = [
        compare(
            "last tenth of a million steps against the first: step, ms", np.median(steps[-100:]), np.median(steps[:100])
        )
    ]
    print_table(
        HEADER, [*rows, compare("resident memory, MB", memory[-len(memory) // 20][0], memory[len(memory) // 10][0])]
    )


def run() -> None:
    print_table(HEADER, [*autoclip(), *late_batch(), *checkpoint_stall(), *replay_buffer_stall(), *start_up()])
