import os
import pty
import shlex
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest
import torch

from tests.launching import TOY, Job, launcher, outcome, rows, start, summary, train, wait_until
from tests.support.launches import ENDLESS, task

from accelerate_template.distributed.shutdown import diagnose
from accelerate_template.store.checkpoint import is_intact


def assert_stopped(run):
    step = summary(run)["step"]
    assert summary(run)["status"] == "stopped" and is_intact(run / "checkpoints" / f"step-{step}")
    assert rows(run)[-1]["step"] == step


def test_an_nccl_error_keeps_its_cause():
    text = "NCCL error in: NCCLUtils.cpp:77, unhandled system error\nLast error:\nno space in /dev/shm"
    failure = diagnose(torch.distributed.DistBackendError(f"{text}\nException raised from x\nframe #0: c10"))
    assert "no space in /dev/shm" in failure.cause and "frame" not in failure.cause and "network" not in failure.cause


@pytest.mark.slow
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


@pytest.mark.slow
@pytest.mark.parametrize(("name", "rank"), [("SIGTERM", 0), ("SIGINT", 1), ("SIGUSR1", 1)])
def test_a_signal_to_one_rank_and_its_workers_stops_all(name, rank, run):
    job = start(run, *ENDLESS, processes=2).reach(run, 3)
    for process in [psutil.Process(job.ranks[rank].pid), *psutil.Process(job.ranks[rank].pid).children()]:
        process.send_signal(getattr(signal, name))
    assert job.wait().ok().err == ""
    assert_stopped(run)


@pytest.mark.slow
@pytest.mark.parametrize(("config", "name"), [("cpu", "SIGTERM"), ("multi_cpu", "SIGINT"), ("multi_cpu", "SIGKILL")])
def test_a_signal_to_the_launcher_saves_and_prints_the_command_that_continues(config, name, run):
    words = [*launcher(config), *ENDLESS, "wandb.mode=offline", f"run.dir={run}"]
    job = Job(*words, processes=None).reach(run, 3)
    family = job.family()
    job.ranks[0].send_signal(getattr(signal, name))
    wait_until(lambda: not any(each.is_running() and each.status() != "zombie" for each in family[1:]), job=job)
    assert_stopped(run)
    assert shlex.join(words) in job.wait().out


@pytest.mark.slow
def test_a_second_ctrl_c_quits_at_once_but_not_a_double_one(run):
    job = start(run, TOY, env={"TROUBLE": "hang"}).reach(run, 20)
    time.sleep(0.5)
    for pause in (0.01, 1.2, 0):
        assert job.statuses() == [None]
        os.kill(job.ranks[0].pid, signal.SIGINT)
        time.sleep(pause)
    assert job.wait(20).statuses == [130]


@pytest.mark.slow
def test_the_time_limit_is_for_one_launch(run):
    for launch in (1, 2):
        train(run, *ENDLESS, "run.time_limit=3s").ok()
        assert_stopped(run)
        assert summary(run)["wall_seconds"] >= 3 * launch - 0.5


@pytest.mark.slow
@pytest.mark.parametrize("rank", ["0", "1"])
def test_an_exception_on_one_rank_ends_all_with_the_cause(rank, run):
    result = start(run, TOY, processes=3, env={"TROUBLE": "exception", "IN_RANK": rank}).wait(60)
    assert result.statuses == [1, 1, 1] and result.err.count("Traceback") == 1 and f"on rank {rank}" in result.err
    assert summary(run)["status"] == "failed" and "a bug in the task" in summary(run)["error"]


def test_out_of_memory_names_the_micro_batch_size(run):
    train(run, TOY, env={"TROUBLE": "memory"}).refused("train.micro_batch_size", status=1)


@pytest.mark.slow
def test_a_rank_that_hangs_gives_a_timeout(run):
    result = train(run, TOY, "distributed.timeout=5", processes=2, env={"TROUBLE": "hang", "IN_RANK": "1"})
    result.refused("lost contact", "distributed.timeout", status=1)


@pytest.mark.slow
@pytest.mark.skipif(not hasattr(psutil.Process, "rlimit"), reason="needs Linux")
def test_a_disk_that_takes_no_more_ends_every_rank_and_loses_nothing(run, tmp_path):
    settings = [TOY, "model.width=128", "task.step_seconds=0.02"]
    job = start(run, *settings, processes=2).reach(run, 12)
    wait_until((run / "checkpoints" / "step-10").exists)
    psutil.Process(job.ranks[0].pid).rlimit(psutil.RLIMIT_FSIZE, (100_000, 100_000))
    job.wait(60).refused("cannot write", status=1)
    assert summary(run)["status"] == "failed"
    train(run, *settings, processes=2).ok()
    train(tmp_path / "unbroken", *settings, processes=2).ok()
    assert outcome(run) == outcome(tmp_path / "unbroken")
