"""A run in a bucket beside one in a folder: the stall of a large save on a slow link, and many checkpoints."""

import importlib
import os
import tempfile
import time
from statistics import median
from typing import Any

import torch
from torch import nn

from .growth import HEADER, compare
from .measuring import QUIET, print_table, python
from accelerate_template import Mean, Task

SAVE_EVERY, STEP_SECONDS = 100, 0.2


class Heavy(Task):
    """Has 500 MB to save, and steps that leave the CPU alone, as those on a GPU do."""

    def build_model(self, **arguments: Any) -> nn.Module:
        model = nn.Linear(1, 1)
        model.ballast = nn.Parameter(torch.ones(125_000_000), requires_grad=False)
        return model

    def dataset(self, split: str) -> Any:
        return list(torch.ones(64, 1))

    def before_step(self, done: float) -> None:
        print(time.monotonic())
        time.sleep(STEP_SECONDS)
        if self.run_info.step == 3 * SAVE_EVERY + 1:
            print(flush=True)
            os._exit(0)

    def forward(self, batch: Any) -> dict[str, Mean]:
        return {"loss": Mean.of(self.model(batch).square())}


def stall(place: str) -> float:
    """Returns by how much a step with a save is longer than the others, as the median of three."""
    settings = [f"task._target_={__name__}.Heavy", "data.path=null", "eval.splits=[]", "ema.decay=null"]
    printed = python("train.py", *QUIET, *settings, f"checkpoint.every={SAVE_EVERY}", f"run.dir={place}")
    times = [float(line) for line in printed.splitlines() if line[:1].isdigit()]
    steps = [later - earlier for earlier, later in zip(times, times[1:], strict=False)]
    return median(steps[save * SAVE_EVERY - 1] for save in (1, 2, 3)) - median(steps)


def seconds(*words: str) -> float:
    started = time.perf_counter()
    python(*words)
    return time.perf_counter() - started


def run() -> None:
    support = importlib.import_module("tests.support.buckets")
    with support.s3_server() as address, tempfile.TemporaryDirectory() as folder:
        bucket = support.Bucket(address)
        os.environ.update(bucket.env, XDG_CACHE_HOME=folder)
        costs = []
        for count in (100, 10):
            words = ["train.py", *QUIET, "checkpoint.keep_every=2", "model.width=8", "train.steps=9999"]
            python(*words, f"train.steps={2 * count}", f"run.dir={folder}/{count}")
            bucket.files.put(f"{folder}/{count}/", (url := f"{bucket.url}/{count}") + "/", recursive=True)
            resume = [*words, "run.allow_changes=true", "run.time_limit=1e-9", f"run.dir={url}"]
            costs.append([min(seconds(*each) for _ in range(2)) for each in (resume, ["report.py", url])])
        rows = [
            compare(f"{what} at 100 checkpoints against 10, s", *pair)
            for what, *pair in zip(["a resume", "a report"], *costs, strict=True)
        ]
        bucket.bytes_a_second = 50e6
        rows.append(
            compare(
                "the stall of 500 MB, at 50 MB/s against a folder, s",
                stall(f"{bucket.url}/big"),
                stall(f"{folder}/big"),
            )
        )
    print_table(HEADER, rows)
