"""What the benchmarks share."""

import itertools
import json
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

ROOT = Path(__file__).parents[1]
QUIET = ["wandb.mode=disabled", "eval.every=10000000", "checkpoint.every=10000000"]


def python(*words: str, threads: int | None = None, processes: int = 1, root: Path = ROOT) -> str:
    launcher = ["-m", "torch.distributed.run", "--standalone", f"--nproc-per-node={processes}"] * (processes > 1)
    env = os.environ | ({"OMP_NUM_THREADS": str(threads)} if threads else {})
    done = subprocess.run([sys.executable, *launcher, *words], cwd=root, env=env, capture_output=True, text=True)
    if done.returncode:
        sys.exit(done.stderr)
    return done.stdout


def python_with_peak(*words: str) -> tuple[str, float]:
    """What it prints, and its peak of resident memory in MB."""
    with tempfile.TemporaryFile("w+") as printed:
        process = subprocess.Popen([sys.executable, *words], cwd=ROOT, stdout=printed)
        _, status, usage = os.wait4(process.pid, 0)
        if status:
            sys.exit(f"{words} failed")
        printed.seek(0)
        return printed.read(), usage.ru_maxrss * 1024 / 1e6


def train(*settings: str, **options: Any) -> tuple[dict[str, Any], list[Any]]:
    """The summary and the metrics of a real run of train.py."""
    with tempfile.TemporaryDirectory() as run:
        python("train.py", *QUIET, *settings, f"run.dir={run}", **options)
        rows = [json.loads(line) for line in Path(run, "metrics.jsonl").read_text().splitlines()]
        return json.loads(Path(run, "summary.json").read_text()), rows


def step_seconds(lines: list[Any]) -> float:
    """Returns the median time of a step between the log's lines, without the first ones, which compile and warm up."""
    pairs = itertools.pairwise(lines[1:])
    return statistics.median((b["train_seconds"] - a["train_seconds"]) / (b["step"] - a["step"]) for a, b in pairs)


def _cell(value: Any) -> str:
    if not isinstance(value, float):
        return str(value)
    return f"{value:.3g}" if value < 1000 else f"{value:,.0f}"


def print_table(header: list[str], rows: list[list[Any]]) -> None:
    cells = [list(map(_cell, row)) for row in rows]
    print("\n".join(f"| {' | '.join(row)} |" for row in [header, ["---"] * len(header), *cells]) + "\n", flush=True)
