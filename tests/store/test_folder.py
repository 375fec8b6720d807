import os
import shutil

import pytest

from template import utils
from tests.launching import TOY, Job, outcome, rows, start, summary, train


def files_of(folder):
    return {file: file.read_bytes() for file in folder.rglob("*") if file.is_file()}


def test_a_finished_run_reports_and_does_nothing_even_when_moved(run, tmp_path):
    train(tmp_path / "first", TOY).ok()
    shutil.move(tmp_path / "first", run)
    before = {path: path.stat().st_mtime_ns for path in run.rglob("*")}
    assert "finished" in train(run, TOY, "log.every=5").ok().out
    assert before == {path: path.stat().st_mtime_ns for path in run.rglob("*")}


@pytest.mark.slow
def test_a_change_is_refused_with_both_values_unless_it_is_meant(run):
    train(run, TOY).ok()
    train(run, TOY, "train.steps=50", "seed=4").refused("train.steps: was 40, is now 50", "seed: was 0, is now 4")
    train(run, TOY, "train.steps=50", "run.allow_changes=true").ok()
    assert [row["step"] for row in rows(run)] == list(range(1, 51))
    train(run, f"--config={run / 'config.yaml'}", "seed=4").refused("seed")


@pytest.mark.slow
def test_a_meant_change_never_costs_or_mislabels_the_result(run):
    train(run, TOY).ok()
    train(run, TOY, "optim.lr=0.5", "run.allow_changes=true").refused("no steps left")
    train(run, TOY, "train.steps=41", "ema.decay=null", "run.allow_changes=true").ok()
    assert "val_ema/loss" not in summary(run)["metrics"] and not (run / "ema.safetensors").exists()
    before = outcome(run)
    for kind in ("checkpoints", "best"):
        shutil.rmtree(run / kind)
    train(run, TOY, "train.steps=50", "run.allow_changes=true").refused("train.init_from")
    assert outcome(run) == before


@pytest.mark.slow
def test_data_may_move_but_not_change(run, tmp_path):
    table = shutil.copy("data/digits.csv", tmp_path / "digits.csv")
    train(run, "train.steps=5", "run.time_limit=0.001").ok()
    train(run, "train.steps=5", "run.time_limit=0.001", f"data.path={table}").ok()
    table.write_text(table.read_text().replace(",16,", ",15,", 1))
    train(run, "train.steps=5", f"data.path={table}").refused("data.path: the content")


@pytest.mark.slow
def test_a_folder_in_use_is_refused_and_a_killed_run_frees_it(run):
    settings = [TOY, "task.step_seconds=0.05", "train.steps=9999"]
    first = start(run, *settings).reach(run, 1)
    train(run, *settings).refused("in use")
    first.kill()
    train(run, *settings, "run.time_limit=0.001").ok()


def test_other_peoples_results_are_not_overwritten(run):
    run.mkdir()
    (run / "model.safetensors").write_text("mine")
    train(run, TOY).refused("model.safetensors")
    assert [path.read_text() for path in run.iterdir()] == ["mine"]


def test_each_run_dir_is_new_and_not_open_to_all(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    mask = os.umask(0o022)
    folders = {utils.create_run_dir("~/runs") for _ in range(3)}
    os.umask(mask)
    assert folders == set((tmp_path / "runs").iterdir()) and len(folders) == 3
    assert {folder.stat().st_mode & 0o777 for folder in folders} == {0o755}


@pytest.mark.slow
@pytest.mark.parametrize("processes", [1, 2])
def test_a_run_whose_folder_was_moved_leaves_the_next_one_there_alone(processes, run, tmp_path):
    job = start(run, TOY, "task.step_seconds=0.05", "log.every=5", processes=processes).reach(run, 15)
    family = job.family()
    for process in family:
        process.suspend()
    run.rename(tmp_path / "old")
    train(run, TOY, "seed=1").ok()
    before = files_of(run)
    for process in family:
        process.resume()
    job.wait().refused("was moved", status=1)
    assert files_of(run) == before
    train(tmp_path / "old", TOY, "task.step_seconds=0.05", "log.every=5").ok()
    assert summary(tmp_path / "old")["status"] == "finished"


@pytest.mark.slow
def test_the_config_of_a_copied_run_names_both_folders(run, tmp_path):
    train(run, TOY, "run.time_limit=0.001").ok()
    shutil.copytree(run, copy := tmp_path / "copy")
    told = Job("train.py", f"--config={copy}/config.yaml").wait().ok().err
    assert told.count("warning") == 1 and str(copy) in told and str(run) in told
    assert not train(copy, f"--config={copy}/config.yaml").ok().err


@pytest.mark.parametrize("name", ["task.json", "best/a.txt", "launches.jsonl", "pretrained/a", "media/a/step-9.png"])
def test_a_folder_with_a_users_file_under_one_of_our_names_is_refused(name, run):
    (run / name).parent.mkdir(parents=True, exist_ok=True)
    (run / name).write_text("{}")
    train(run, TOY).refused("would overwrite", name.partition("/")[0])
    assert files_of(run) == {run / name: b"{}"}


def test_a_name_that_is_too_long_is_one_line(tmp_path):
    train(tmp_path / ("n" * 300), TOY).refused("run.dir", "too long")
