import psutil
import pytest

from tests.launching import TOY, outcome, start, train, wait_until
from tests.support.launches import ENDLESS, task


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


def test_loader_workers_end_with_a_killed_rank(run):
    job = start(run, *ENDLESS, "data.workers=2").reach(run, 3)
    rank, *workers = job.family()
    rank.kill()
    wait_until(lambda: not any(each.is_running() and each.status() != "zombie" for each in workers))
    assert len(workers) == 4  # validation's stay alive
