"""A run owns its folder and nothing else, and saves before it ends."""

import os
import pty
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from ..launching import ROOT, TOY, Job, outcome, rows, start, summary, train, wait_until
from .test_stopping import ENDLESS, assert_stopped
from accelerate_template.store.checkpoint import Checkpoint


def task(name):
    return f"task._target_=tests.system.mishaps.{name}"


def files_of(folder):
    return {file: file.read_bytes() for file in folder.rglob("*") if file.is_file()}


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


@pytest.mark.parametrize("name", ["SIGHUP", "SIGQUIT", "SIGUSR2", "SIGXCPU"])
def test_each_signal_that_ends_a_process_saves_first(name, run):
    job = start(run, *ENDLESS).reach(run, 3)
    for process in job.family():
        process.send_signal(getattr(signal, name))
    job.wait().ok()
    assert_stopped(run)


@pytest.mark.slow
def test_a_terminal_that_hangs_up_costs_no_step(run):
    ours, theirs = pty.openpty()
    words = [sys.executable, "train.py", TOY, task("Chatty"), *ENDLESS[1:], f"run.dir={run}"]
    process = subprocess.Popen(words, preexec_fn=lambda: os.login_tty(theirs))
    try:
        wait_until(lambda: os.read(ours, 9999) and len(rows(run)) > 3)
        os.close(theirs), os.close(ours)
        assert process.wait(60) == 0
    finally:
        process.kill()
    assert_stopped(run)


@pytest.mark.slow
def test_under_nohup_it_goes_on(run):
    job = Job("nohup", "python", "train.py", TOY, "task.step_seconds=0.03", f"run.dir={run}", processes=None)
    job.reach(run, 3).ranks[0].send_signal(signal.SIGHUP)
    assert job.wait().ok() and summary(run)["status"] == "finished"


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads the process's memory map")
@pytest.mark.parametrize(("name", "status"), [("SIGINT", 130), ("SIGUSR1", 0)])
def test_a_signal_during_the_imports(name, status, run):
    job = Job("python", "train.py", TOY, f"run.dir={run}", processes=None)
    wait_until(lambda: "libtorch" in Path(f"/proc/{job.ranks[0].pid}/maps").read_text())
    job.ranks[0].send_signal(getattr(signal, name))
    assert (job.wait().statuses, job.wait().err) == ([status], "")
    assert not run.exists() if status else (summary(run)["status"], summary(run)["step"]) == ("stopped", 1)


def test_a_checkpoint_that_cannot_or_must_not_be_removed_costs_a_warning(run, tmp_path):
    settings = [TOY, "checkpoint.every=1", "train.steps=6", "checkpoint.keep=3"]
    for _ in range(3):
        train(run, *settings, "run.time_limit=0.001").ok()
    (run / "checkpoints/step-1/notes.txt").write_text("mine")
    (run / "checkpoints/step-2").symlink_to((run / "checkpoints/step-2").rename(tmp_path / "archived"))
    assert train(run, *settings).ok().err.count("warning: cannot remove") == 2
    assert sorted(each.name[-1] for each in run.glob("checkpoints/*")) == list("12456")
    assert (run / "checkpoints/step-1/notes.txt").exists() and Checkpoint(tmp_path / "archived").read("progress")[
        "step"
    ] == 2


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


def test_data_from_elsewhere_that_changes_is_noticed(run):
    for env, words in [({}, ""), ({}, ""), ({"SCALE": "2"}, "other examples"), ({"ROWS": "49"}, "50 examples, now 49")]:
        told = train(run, TOY, task("FromElsewhere"), "run.time_limit=0.001", env=env).ok().err
        assert words in told and bool(told) == bool(words)


@pytest.mark.slow
def test_a_terminal_that_takes_only_ascii_gets_escapes(run):
    words = ["python", "train.py", TOY, task("Chatty"), f"run.dir={run}"]
    assert r"na\xefve \u65e5" in Job(*words, processes=None, env={"PYTHONIOENCODING": "ascii"}).wait().ok().out


def test_a_run_that_goes_over_to_fp16_starts_with_a_high_loss_scale(run, tmp_path):
    shutil.copytree(ROOT / "tests/releases/v0_1/runs/one-stopped", released := tmp_path / "released")
    train(run, TOY, "run.time_limit=0.001").ok()
    for folder in (run, released):
        changes = ["train.precision=fp16", "run.allow_changes=true", "run.time_limit=0.001"]
        train(folder, f"--config={folder}/config.yaml", *changes).ok()
        assert (
            Checkpoint(folder / f"checkpoints/step-{summary(folder)['step']}").read("gradients")["loss_scale"] >= 2**15
        )


@pytest.mark.slow
@pytest.mark.parametrize(("name", "processes"), [("Toy", 1), ("OddBatches", 2)])
def test_spawned_workers_give_the_same_bits_and_survive_a_signal(name, processes, run, tmp_path):
    settings = [TOY, task(name), "task.augment=true", "task.step_seconds=0.03", "distributed.fsdp=true"]
    spawned = ["data.workers=1", "data.worker_start=spawn"]
    job = start(run, *settings, *spawned, processes=processes).reach(run, 3)
    workers = [each for each in job.family() if "spawn_main" in " ".join(each.cmdline())]
    for process in [*workers, psutil.Process(job.ranks[0].pid)]:
        process.terminate()
    assert job.wait().ok() and len(workers) == 2 * processes
    for folder in (run, tmp_path / "plain"):
        train(folder, *settings, processes=processes).ok()
    assert outcome(run) == outcome(tmp_path / "plain")


def test_validations_workers_stay_alive(run, tmp_path):
    train(run, TOY, task("WatchedValidation"), "data.workers=2", env={"FETCHED_BY": str(tmp_path / "ids")}).ok()
    assert len(set((tmp_path / "ids").read_text().split())) == 3  # and the rank, which looks at a few examples
