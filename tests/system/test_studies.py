"""Sweeps that know their runs again, and reports that name the right winner."""

import csv
import json
import os
import shutil

import numpy as np
import pytest

from ..launching import ROOT, TOY, assert_close, script, summary, train
from .test_folders import task
from accelerate_template.tools.comparison import find_runs
from accelerate_template.tools.sweep import plan_sweep

SCRIPTED = [TOY, task("Scripted"), "eval.every=1", "checkpoint.best_metric=val/error", "ema.decay=null"]


def report(*words):
    script("report.py", *words, "--csv", table := words[0].parent / "table.csv").ok()
    return list(csv.DictReader(table.read_text("utf-8").splitlines()))


def test_a_sweep_knows_its_finished_runs_whatever_the_keys(run):
    def finished(*grid):
        return [job.is_finished for job in plan_sweep(["tests/toy.yaml"], [f"run.dir={run}", *grid])]

    for job in plan_sweep(["tests/toy.yaml"], [f"run.dir={run}", "optim.lr=1e-3,1e-2", "seed=0"]):
        script("train.py", *job.arguments).ok()
    assert finished("seed=0,1", "optim.lr=0.01,0.001") == [True, True, False, False]
    assert finished("optim.lr=1e-3,1e-2", "seed=1") == [False, False]
    assert finished("eval.every=10,5", "optim.lr=1e-3") == [True, False]


def test_a_sweep_knows_a_folder_of_the_release(run):
    shutil.copytree(ROOT / "tests/releases/v0_1/runs/one-finished", folder := run / "optim.lr=0.01")
    jobs = plan_sweep([str(folder / "config.yaml")], [f"run.dir={run}", "seed=0,1"])
    assert [(job.folder.name, job.is_finished) for job in jobs] == [(folder.name, True), ("seed=1", False)]


def test_branches_from_different_steps_are_different_settings(run, tmp_path):
    train(parent := tmp_path / "parent", TOY, "train.steps=4", "checkpoint.keep_every=1").ok()
    for step in (1, 2):
        train(run / str(step), TOY, "train.steps=4", f"run.branch_from={parent}/checkpoints/step-{step}").ok()
    assert sorted(row["run.branch_from"] for row in report(run)) == ["step-1", "step-2"]


def test_long_values_get_names_that_fit(run):
    values = f"{'あ' * 37},{'い' * 37}"
    jobs = plan_sweep([], [f"run.dir={run}", *(f"{key}={values}" for key in ("wandb.project", "wandb.entity"))])
    assert len({job.folder for job in jobs}) == 4 and max(len(job.folder.name.encode()) for job in jobs) < 250


def test_a_folder_that_takes_no_run_is_refused(tmp_path):
    (tmp_path / "file").touch()
    for folder in (tmp_path / "file" / "runs", tmp_path / ("long" * 99)):
        script("sweep.py", TOY, f"run.dir={folder}", "seed=0,1").refused("run.dir")


@pytest.mark.slow
def test_a_sweep_gives_each_run_several_processes(run, tmp_path):
    script("sweep.py", TOY, "--processes=2", f"run.dir={run}", "seed=0").ok()
    train(tmp_path / "one", TOY).ok()
    assert summary(run / "run")["world_size"] == 2
    assert_close(run / "run", tmp_path / "one")


def test_runs_that_stopped_early_are_ranked_by_their_best(run):
    curves = {"a": [5, 1, 9, 9], "b": [2, 3, 8], "c": [5, 4, 3, 7, 7], "d": [4, 6, 6]}
    for name, scores in curves.items():
        train(run / name, *SCRIPTED, f"task.scores={scores}", "train.patience=2").ok()
    best = [(row["runs"], float(row["val/error"]), float(row["step"])) for row in report(run)]
    assert best == [("a", 1, 2), ("b", 2, 1), ("c", 3, 3), ("d", 4, 1)]
    assert [row["runs"] for row in report(run, "--at=last")] == list("dcba")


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
