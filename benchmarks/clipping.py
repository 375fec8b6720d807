"""AutoClip's percentile beside a fixed norm: on data in which few rows matter most, and on the shipped examples."""

import io
import tempfile
from contextlib import redirect_stdout
from pathlib import Path
from statistics import mean

import numpy as np

from train import train

from .measuring import print_table
from accelerate_template import load_config

CLIPS = {"norm 1": "clip.mode=norm", **{f"auto {value}": f"clip.percentile={value}" for value in (10, 90, 99)}}
ROWS, SEEDS = 40_000, 3


def write_table(file: Path, share: float, kind: str) -> Path:
    """A rare class lies in the tail of a noisy score. A rare large target has a flag of its own."""
    random = np.random.default_rng(0)
    x = random.normal(size=(ROWS, 8))
    if kind == "class":
        score = x[:, 0] + x[:, 1] + 0.5 * random.logistic(size=ROWS)
        label = score > np.quantile(score, 1 - share)
    else:
        label = x[:, 1] + 50 * (x[:, 0] > np.quantile(x[:, 0], 1 - share))
    np.savetxt(file, np.column_stack([x, label]), "%.4g", ",", header="a,b,c,d,e,f,g,h,label", comments="")
    return file


def val_loss(config: str, *settings: str) -> float:
    with tempfile.TemporaryDirectory() as run, redirect_stdout(io.StringIO()):
        words = [*settings, "wandb.mode=disabled", "eval.every=10000000", f"run.dir={run}"]
        return train(load_config([f"configs/{config}.yaml"], words))["metrics"]["val/loss"]


def run() -> None:
    with tempfile.TemporaryDirectory() as folder:
        work = {
            f"{share:.2%} {name}": [
                "default",
                f"data.path={write_table(Path(folder, f'{kind}{share}.csv'), share, kind)}",
            ]
            for kind, name in [("class", "positives"), ("target", "large targets")]
            for share in (0.0055, 0.001)
        }
        work |= {"digits": ["default"], "the digits at a rate of 0.3": ["default", "optim.lr=0.3"]}
        work |= {"`image`": ["image"], "`lm`, 200 steps": ["lm", "train.steps=200", "task.sample_length=0"]}
        rows = [
            [
                name,
                *(
                    f"{mean(val_loss(*words, clip, f'seed={seed}') for seed in range(SEEDS)):.4g}"
                    for clip in CLIPS.values()
                ),
            ]
            for name, words in work.items()
        ]
    print_table(["`val/loss`", *CLIPS], rows)
