"""The speedrun recipes on a text whose last tenth is for validation, against a baseline's training time."""

import subprocess
import tempfile
from pathlib import Path

from matplotlib.figure import Figure

from .measuring import ROOT, print_table, train

RECIPES = {"speedrun": (1.88, 5), "speedrun_long": (1.58, 1)}  # the loss to reach, and the seeds
BASELINE_LOSS = 1.88


def _split(text_file: Path, folder: str) -> list[str]:
    text = text_file.read_text()
    cut = int(len(text) * 0.9)
    Path(folder, "train.txt").write_text(text[:cut])
    Path(folder, "val.txt").write_text(text[cut:])
    return [f"data.path={folder}/train.txt", f"data.val_path={folder}/val.txt", "task.sample_length=0"]


def against(revision: str, text_file: Path, repeats: int) -> None:
    """The short recipe, here and at another commit in turn."""
    with tempfile.TemporaryDirectory() as folder:
        files = subprocess.run(["git", "archive", revision], cwd=ROOT, stdout=subprocess.PIPE, check=True).stdout
        subprocess.run(["tar", "-x", "-C", folder], input=files, check=True)
        settings, roots = ["--config=configs/speedrun.yaml", *_split(text_file, folder)], [ROOT, Path(folder)]
        rounds = [[train(*settings, root=root)[0]["train_seconds"] for root in roots] for _ in range(repeats)]
    ours, theirs = map(min, zip(*rounds, strict=True))
    print_table(["speedrun, seconds", revision, "ratio"], [[ours, theirs, ours / theirs]])


def run(text_file: Path, baseline_seconds: float, plot: Path | None) -> None:
    figure = Figure(figsize=(6.4, 3.6), layout="constrained")
    axes, rows = figure.subplots(), []
    with tempfile.TemporaryDirectory() as folder:
        data = _split(text_file, folder)
        for name, (goal, seeds) in RECIPES.items():
            for seed in range(seeds):
                summary, _ = train(f"--config=configs/{name}.yaml", *data, f"seed={seed}")
                loss, seconds = summary["metrics"]["val/loss"], summary["train_seconds"]
                rows.append([name, seed, goal, f"{loss:.4f}", seconds, baseline_seconds / seconds])
            if plot:  # in a run of its own, as evaluations cool the caches
                lines = train(f"--config=configs/{name}.yaml", *data, f"eval.every={summary['step'] // 12}")[1]
                points = [(line["train_seconds"], line["val/loss"]) for line in lines if "val/loss" in line]
                axes.plot(*zip(*points, strict=True), marker=".", label=f"configs/{name}.yaml")
    print_table(["recipe", "seed", "goal", "val/loss", "train_seconds", "times sooner than the baseline"], rows)
    if plot:
        axes.plot(baseline_seconds, BASELINE_LOSS, "k*", markersize=10, label="the baseline's end")
        axes.set(xscale="log", xlabel="training time, seconds", ylabel="validation loss, nats a character")
        axes.grid(alpha=0.3)
        axes.legend()
        figure.savefig(plot, dpi=110)
