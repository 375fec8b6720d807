"""Signals stop a run in good order, and faults end it with their cause."""

import os
import shlex
import signal
import time

import psutil
import pytest
import torch
from accelerate_template.store.checkpoint import Checkpoint

from ..launching import TOY, Job, curve, launcher, outcome, rows, start, summary, train, wait_until
from accelerate_template.store.checkpoint import Checkpoint, is_intact

ENDLESS = [TOY, "train.steps=100000", "task.step_seconds=0.01", "data.workers=1", "checkpoint.every=99999"]


def assert_stopped(run):
    step = summary(run)["step"]
    assert summary(run)["status"] == "stopped" and is_intact(run / "checkpoints" / f"step-{step}")
    assert rows(run)[-1]["step"] == step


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


def test_a_second_ctrl_c_quits_at_once_but_not_a_double_one(run):
    job = start(run, TOY, env={"TROUBLE": "hang"}).reach(run, 20)
    time.sleep(0.5)
    for pause in (0.01, 1.2, 0):
        assert job.statuses() == [None]
        os.kill(job.ranks[0].pid, signal.SIGINT)
        time.sleep(pause)
    assert job.wait(20).statuses == [130]


def test_loader_workers_end_with_a_killed_rank(run):
    job = start(run, *ENDLESS, "data.workers=2").reach(run, 3)
    rank, *workers = job.family()
    rank.kill()
    wait_until(lambda: not any(each.is_running() and each.status() != "zombie" for each in workers))
    assert len(workers) == 4  # validation's stay alive


def test_the_time_limit_is_for_one_launch(run):
    for launch in (1, 2):
        train(run, *ENDLESS, "run.time_limit=3s").ok()
        assert_stopped(run)
        assert summary(run)["wall_seconds"] >= 3 * launch - 0.5


def test_a_step_that_is_not_finite_touches_nothing_on_any_rank(run):
    result = train(run, TOY, "task.nan_from=0.5", "task.nan_to=0.55", processes=2).ok()
    assert [row["step"] for row in rows(run) if row["train/loss"] is None] == [21, 22]
    assert result.err.count("skipped") == 2 and curve(run, "val_ema/loss")[-1] < 0.3
    last = run / "checkpoints" / "step-40"
    assert len(Checkpoint(last).read("clipper")["history"]) == Checkpoint(last).read("ema")["_extra_state"] == 38


def test_many_such_steps_end_the_run_and_spare_the_last_good_checkpoint(run):
    settings = [TOY, "task.nan_from=0.5", "checkpoint.every=2"]
    train(run, *settings, processes=2).refused("10 steps in a row", status=1)
    assert summary(run)["status"] == "failed"
    assert sorted(path.name for path in run.glob("checkpoints/*")) == ["step-18", "step-20", "step-29"]
    last_good, rescued = (Checkpoint(run / "checkpoints" / f"step-{step}").read("task") for step in (20, 29))
    torch.testing.assert_close(rescued, last_good, rtol=0, atol=0)


@pytest.mark.parametrize("rank", ["0", "1"])
def test_an_exception_on_one_rank_ends_all_with_the_cause(rank, run):
    result = start(run, TOY, processes=3, env={"TROUBLE": "exception", "IN_RANK": rank}).wait(60)
    assert result.statuses == [1, 1, 1] and result.err.count("Traceback") == 1 and f"on rank {rank}" in result.err
    assert summary(run)["status"] == "failed" and "a bug in the task" in summary(run)["error"]


def test_out_of_memory_names_the_micro_batch_size(run):
    train(run, TOY, env={"TROUBLE": "memory"}).refused("train.micro_batch_size", status=1)


def test_a_rank_that_hangs_gives_a_timeout(run):
    result = train(run, TOY, "distributed.timeout=5", processes=2, env={"TROUBLE": "hang", "IN_RANK": "1"})
    result.refused("lost contact", "distributed.timeout", status=1)


def test_a_rank_that_never_arrives_is_named(run):
    result = train(run, TOY, "distributed.timeout=2", processes=2, env={"WORLD_SIZE": "3"})
    result.refused("rank 2 of 3 did not arrive", status=1)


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


def test_wandb_dying_costs_a_warning(run):
    job = start(run, TOY, "task.step_seconds=0.05", "wandb.mode=offline").reach(run, 3)
    services = [process for process in job.family() if "wandb" in process.name()]
    for service in services:
        service.kill()
    result = job.wait().ok()
    ours = result.err.partition("Exception ignored in atexit")[0]  # wandb's own exit handler may complain
    assert services and ours.count("warning: going on without wandb") == 1 and "Traceback" not in ours
    assert summary(run)["status"] == "finished"
