"""The time and memory that reading takes, at ten times the data and in awkward shapes."""

import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from .growth import HEADER, compare, watched
from .measuring import ROOT, print_table
from accelerate_template import load_config

IMAGE, LM = "--config=configs/image.yaml", "--config=configs/lm.yaml"
draw = np.random.default_rng(0)


def table(rows: int, columns: int) -> Callable[[Path], Path]:
    def write(folder: Path) -> Path:
        values = draw.normal(size=(rows, columns))
        header = ",".join([*(f"x{number}" for number in range(columns)), "label"])
        np.savetxt(folder / "t.csv", np.c_[values, values.sum(1) > 0], "%.4g", ",", header=header, comments="")
        return folder / "t.csv"

    return write


def pictures(count: int, size: tuple[int, int]) -> Callable[[Path], Path]:
    def write(folder: Path) -> Path:
        for index in range(count):
            (inner := folder / "pictures" / "ab"[index % 2]).mkdir(parents=True, exist_ok=True)
            noise = Image.fromarray(draw.integers(256, size=(8, 8, 3), dtype=np.uint8))
            noise.resize(size).save(inner / f"{index}.jpg")
        return folder / "pictures"

    return write


def text(megabytes: int, line_end: str) -> Callable[[Path], Path]:
    def write(folder: Path) -> Path:
        with (folder / "t.txt").open("w") as file:
            for n in range(megabytes * 17_000):
                file.write(f"{n:>9} and its double {2 * n:>9} are next to each other{line_end}")
        return folder / "t.txt"

    return write


def cost(write: Callable[[Path], Path], *settings: str) -> tuple[float, float, dict[str, Any]]:
    """A launch's seconds outside training and evaluation, its peak of resident memory, and its summary."""
    with tempfile.TemporaryDirectory() as folder:
        memory = watched(run := Path(folder, "run"), *settings, f"data.path={write(Path(folder))}")
        summary = json.loads((run / "summary.json").read_text())
    seconds = summary["wall_seconds"] - summary["train_seconds"] - summary["eval_seconds"]
    return seconds, max(memory)[0], summary


def against(what: str, this: Any, other: Any, *settings: str) -> list[list[Any]]:
    both = [cost(write, *settings, "train.steps=5")[:2] for write in (this, other)]
    return [compare(f"{what}: {unit}", *pair) for unit, *pair in zip(["s", "MB"], *both, strict=True)]


def evaluation(what: str, write: Callable[[Path], Path], config: str) -> list[Any]:
    summary = cost(write, f"--config={config}", f"eval.every={load_config([config]).eval.every}")[2]
    return compare(f"{what}: evaluation against training, s", summary["eval_seconds"], summary["train_seconds"])


def refusal() -> float:
    with tempfile.TemporaryDirectory() as folder:
        with Path(folder, "line.csv").open("w") as file:
            file.writelines("x" * 10**6 for _ in range(1000))
        start = time.perf_counter()
        done = subprocess.run([sys.executable, "train.py", f"data.path={folder}/line.csv"], cwd=ROOT)
    return time.perf_counter() - start if done.returncode == 2 else float("nan")


def run() -> None:
    rows = against("1,000,000 rows against 100,000", table(1_000_000, 20), table(100_000, 20))
    rows += against("1,000 rows of 20,000 columns against 1,000,000 of 20", table(1000, 20_000), table(1_000_000, 20))
    rows += against("20,000 pictures against 2,000", pictures(20_000, (32, 32)), pictures(2000, (32, 32)), IMAGE)
    rows += against("40 large photos against 4", pictures(40, (4000, 3000)), pictures(4, (4000, 3000)), IMAGE)
    rows += against("50 MB of text on one line against many", text(50, " "), text(50, "\n"), LM)
    rows.append(evaluation("1,000,000 rows", table(1_000_000, 20), "configs/default.yaml"))
    rows.append(evaluation("20 MB of text", text(20, "\n"), "configs/lm.yaml"))
    print_table(HEADER, rows)
    print(f"A line of 1 GB is refused after {refusal():.1f} s, with the imports.")
