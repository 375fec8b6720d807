"""Reading must cost what it reads: ten times the tensors of a checkpoint, and ten times a message's length."""

import json
import tempfile
import timeit
from pathlib import Path

import torch

from .finetuning import MODEL
from .growth import HEADER, compare
from .measuring import print_table, python_with_peak
from accelerate_template.store import checkpoint

TOKENISE = """
import sys, time
from accelerate_template import load_config
from accelerate_template.task import build_task
task = build_task(load_config(["configs/finetune.yaml"], sys.argv[1:]))
start = time.perf_counter()
task.dataset("train")
print(time.perf_counter() - start)
"""


def seconds_to_load(folder: Path, tensors: int) -> float:
    snapshot = checkpoint.take_snapshot({"task": {str(number): torch.ones(100) for number in range(tensors)}}, 0)
    checkpoint.write_manifest(folder, snapshot, [checkpoint.write_shard(folder, snapshot, 0)])
    return min(timeit.repeat(lambda: checkpoint.Checkpoint(folder).keep_open().read("task"), number=1, repeat=3))


def cost_of_a_message(file: Path, characters: int) -> tuple[float, float]:
    turns = [{"role": "user", "content": "Say it. "}, {"role": "assistant", "content": "word " * (characters // 5)}]
    file.write_text((json.dumps({"messages": turns}) + "\n") * 2)
    printed, peak = python_with_peak("-c", TOKENISE, f"model.name={MODEL}", f"data.path={file}")
    return float(printed.splitlines()[-1]), peak


def run() -> None:
    with tempfile.TemporaryDirectory() as name:
        many, few = (seconds_to_load(Path(name, str(count)), count) for count in (3000, 300))
        long, short = (cost_of_a_message(Path(name, f"{size}.jsonl"), size) for size in (5_000_000, 500_000))
    rows = [compare("loading a checkpoint of 3,000 tensors against 300, s", many, few)]
    rows.append(compare("preparing messages of 5 MB against 0.5 MB, s", long[0], short[0]))
    print_table(HEADER, [*rows, compare("the same, peak memory in MB", long[1], short[1])])
