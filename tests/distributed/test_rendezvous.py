import os

import pytest
import torch

from tests.launching import TOY, free_port, start, summary, train, wait_until
from tests.support.launches import task

from accelerate_template.distributed.rendezvous import master_address


def test_slurm_jobs_meet_on_their_first_node_and_on_ports_of_their_own(monkeypatch):
    found = []
    for job in ("7", "8"):
        monkeypatch.setattr(os, "environ", {"SLURM_JOB_ID": job, "SLURM_JOB_NODELIST": "gpu[03-05,9],other"})
        found.append(master_address())
    assert found[0][0] == "gpu03" and found[0][1] != found[1][1]


@pytest.mark.slow
@pytest.mark.parametrize("rank", [0, 1])
def test_a_wait_soon_says_for_whom(rank, run):
    group = {"WORLD_SIZE": "2", "RANK": str(rank), "LOCAL_RANK": "0", "MASTER_PORT": str(free_port())}
    job = start(run, TOY, env=group | {"MASTER_ADDR": "127.0.0.1"})
    wait_until(lambda: f"waits for rank {1 - rank} of 2" in job.logs[1].read_text(), 40, job)
    assert "WORLD_SIZE=1" in job.logs[1].read_text() and job.statuses() == [None]


@pytest.mark.slow
def test_slow_work_on_one_process_trips_no_timeout(run):
    slow = {"SLOW_IN": "prepare dataset optimizers evaluate after_eval", "SLOW_RANK": "1", "SLOW_FOR": "4"}
    result = train(run, TOY, task("SlowOnOne"), "distributed.timeout=3", processes=2, env=slow).ok()
    assert result.out.count("pausing") == 5


@pytest.mark.slow
def test_a_process_that_dies_in_slow_work_is_not_waited_for(run):
    slow = {"SLOW_IN": "dataset", "SLOW_RANK": "1", "SLOW_FOR": "999"}
    job = start(run, TOY, task("SlowOnOne"), "distributed.timeout=3", processes=2, env=slow)
    wait_until(lambda: "pausing" in job.logs[0].read_text(), job=job)
    job.ranks[1].kill()
    assert "lost contact" in job.wait(60).err and job.statuses()[0] == 1


@pytest.mark.slow
def test_machines_whose_restart_counts_differ_meet_again_in_the_launchers_store(run):
    store = torch.distributed.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    env = {"WORLD_SIZE": "2", "LOCAL_RANK": "0", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(store.port)}
    env["TORCHELASTIC_USE_AGENT_STORE"] = "True"
    for counts, trouble, status in [("00", "exception", 1), ("01", None, 0)]:
        own = [{"RANK": str(rank), "TORCHELASTIC_RESTART_COUNT": count} for rank, count in enumerate(counts)]
        jobs = [start(run, TOY, "distributed.timeout=30", env=env | each | {"TROUBLE": trouble}) for each in own]
        assert [job.wait().statuses for job in jobs] == [[status]] * 2
    assert summary(run)["status"] == "finished"


@pytest.mark.slow
def test_the_others_wait_for_preparation_longer_than_the_timeout(run):
    train(run, TOY, "train.steps=1", "task.prepare_seconds=6", "distributed.timeout=5", processes=2).ok()
    assert summary(run)["world_size"] == 2


@pytest.mark.slow
def test_a_rank_that_never_arrives_is_named(run):
    result = train(run, TOY, "distributed.timeout=2", processes=2, env={"WORLD_SIZE": "3"})
    result.refused("rank 2 of 3 did not arrive", status=1)
