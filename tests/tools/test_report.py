import csv
import html
import json
import os
import shutil
import statistics

import matplotlib.axes
import numpy as np
import pytest

from tests.launching import ROOT, TOY, script, summary, train
from tests.support.launches import task

from accelerate_template import compare_runs
from accelerate_template.tools.comparison import find_runs

SCRIPTED = [TOY, task("Scripted"), "eval.every=1", "checkpoint.best_metric=val/error", "ema.decay=null"]


def report(*words):
    script("report.py", *words, "--csv", table := words[0].parent / "table.csv").ok()
    return list(csv.DictReader(table.read_text("utf-8").splitlines()))


@pytest.mark.slow
def test_the_report_ranks_settings_with_the_runs_own_numbers(tmp_path):
    name, runs = "<b>&[red]", tmp_path / "runs"
    for folder, seed, rate in [("slow", 0, 1e-4), (name, 0, 1e-2), ("twin", 1, 1e-2)]:
        train(runs / folder, TOY, f"seed={seed}", f"optim.lr={rate}").ok()
    train(runs / "stopped", TOY, "seed=2", "run.time_limit=0.001").ok()
    shutil.copytree(runs / "slow", runs / "broken")
    (runs / "broken" / "summary.json").write_text('{"form')
    with (runs / "broken" / "metrics.jsonl").open("a") as file:
        file.write('{"step": 41, "tra')
    shutil.copytree(runs / "slow", runs / "live")
    (runs / "live" / "summary.json").write_text(json.dumps(summary(runs / "slow") | {"status": "running", "step": 0}))

    shown = script("report.py", runs, "--html", tmp_path / "page.html").ok().out
    settings, each_run = ([line.split() for line in table.splitlines()] for table in shown.split("\n\n")[1:3])
    losses = [summary(runs / folder)["metrics"]["val/loss"] for folder in (name, "twin")]
    assert settings[0][:4] == ["#", "optim.lr", "finished", "val/loss"]
    assert settings[1][:6] == [
        "1",
        "0.01",
        "2/3",
        f"{statistics.mean(losses):.4f}",
        "±",
        f"{statistics.stdev(losses):.2g}",
    ]
    found = {line[1]: line[3:6] for line in each_run}
    assert found[name] == ["finished", "40", f"{losses[0]:.4f}"] and found["stopped"][:2] == ["stopped", "1"]
    assert found["broken"][:2] == ["damaged", "40"] and found["live"][:2] == ["running", "40"]
    page = (tmp_path / "page.html").read_text("utf-8")
    assert html.escape(name) in page and "<b>" not in page and "https://" not in page
    assert all(f'alt="{key} against' in page for key in ("val/loss", "lr", "grad_norm", "clip_threshold"))


@pytest.mark.slow
def test_branches_from_different_steps_are_different_settings(run, tmp_path):
    train(parent := tmp_path / "parent", TOY, "train.steps=4", "checkpoint.keep_every=1").ok()
    for step in (1, 2):
        train(run / str(step), TOY, "train.steps=4", f"run.branch_from={parent}/checkpoints/step-{step}").ok()
    assert sorted(row["run.branch_from"] for row in report(run)) == ["step-1", "step-2"]


@pytest.mark.slow
def test_runs_that_stopped_early_are_ranked_by_their_best(run):
    curves = {"a": [5, 1, 9, 9], "b": [2, 3, 8], "c": [5, 4, 3, 7, 7], "d": [4, 6, 6]}
    for name, scores in curves.items():
        train(run / name, *SCRIPTED, f"task.scores={scores}", "train.patience=2").ok()
    best = [(row["runs"], float(row["val/error"]), float(row["step"])) for row in report(run)]
    assert best == [("a", 1, 2), ("b", 2, 1), ("c", 3, 3), ("d", 4, 1)]
    assert [row["runs"] for row in report(run, "--at=last")] == list("dcba")


@pytest.mark.slow
def test_folds_are_averaged_and_text_stays_text(run):
    for rate, label in [(0.1, "=1+1"), (0.2, "@SUM(A1)")]:
        for fold in range(3):
            settings = [f"optim.lr={rate}", f"task.fold={fold}", f"task.label={label}", "train.steps=1"]
            train(run / f"{rate}-{fold}", *SCRIPTED, *settings).ok()
    table = report(run, "--over", "task.fold")
    assert [row["task.label"] for row in table] == ["'=1+1", "'@SUM(A1)"]
    for row, rate in zip(table, (0.1, 0.2), strict=True):
        errors = 1 + np.arange(3) ** 2 * rate
        assert [float(row["val/error"]), float(row["val/error std"])] == [errors.mean(), errors.std(ddof=1)]
    script("report.py", run, "--over=task.folds").refused("did you mean task.fold")
    (mine := run / "mine.csv").write_text("rank,team\n1,ours\n")
    script("report.py", run, "--csv", mine).refused("not a report")


@pytest.mark.slow
def test_the_report_has_evals_scores_and_every_training_metric(run):
    train(run / "a", TOY).ok()
    scores = json.loads(script("eval.py", run / "a", "--split=test").ok().out)
    assert float(report(run, "--metric=test/loss", "--html", run / "page.html")[0]["test/loss"]) == scores["test/loss"]
    assert 'alt="train/worst against step' in (run / "page.html").read_text("utf-8")
    assert "test/loss (last)" in report(run, "--at=best")[0]
    train(run / "a", TOY, "train.steps=50", "run.allow_changes=true").ok()
    assert "test/loss" not in report(run)[0]  # those were of other weights


def test_an_unreadable_subfolder_is_skipped(run, monkeypatch, capsys):
    shutil.copytree(ROOT / "tests/releases/v0_1/runs/one-finished", run / "a")
    (run / "private").mkdir()
    listdir = os.listdir

    def as_another_user(path):  # root can read any folder
        if path.name == "private":
            raise PermissionError(13, "Permission denied")
        return listdir(path)

    monkeypatch.setattr(os, "listdir", as_another_user)
    assert [each.name for each in find_runs([run])] == ["a"] and "Permission denied" in capsys.readouterr().err


def test_a_thinned_curve_keeps_its_spike(run, monkeypatch):
    train(run / "a", TOY, "train.steps=2").ok()
    lines = [
        {"step": step, "train_seconds": step, "train/loss": 99.0 if step == 4321 else 1.0} for step in range(1, 9999)
    ]
    (run / "a" / "metrics.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))
    drawn, plot = [], matplotlib.axes.Axes.plot
    monkeypatch.setattr(
        matplotlib.axes.Axes, "plot", lambda axes, x, y, *a, **k: drawn.append(y) or plot(axes, x, y, *a, **k)
    )
    compare_runs([run], html=run / "page.html")
    assert drawn and all(len(values) < 5000 and max(values) == 99 for values in drawn)
