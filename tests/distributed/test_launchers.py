import json

import pytest

from tests.launching import (
    ROOT,
    TOY,
    Job,
    assert_close,
    command,
    free_port,
    launcher,
    outcome,
    summary,
    train,
    wait_until,
)

pytestmark = pytest.mark.slow


@pytest.fixture
def elsewhere(tmp_path):
    """A working folder whose runs/ is not the project's."""
    for name in ("train.py", "data", "tests", "accelerate_configs"):
        (tmp_path / name).symlink_to(ROOT / name)
    return tmp_path


def test_a_bare_launch_works_and_says_which_device_it_found(elsewhere):
    result = command("accelerate", "launch", "train.py", cwd=elsewhere, env={"CUDA_VISIBLE_DEVICES": ""}).ok()
    (run,) = (elsewhere / "runs").iterdir()
    assert summary(run)["status"] == "finished" and "no GPU found" in result.out


def test_gpu_configs_run_anywhere_and_side_by_side(tmp_path):
    jobs = {
        name: Job(
            *launcher(name, "--num_processes=2"),
            TOY,
            f"run.dir={tmp_path / name}",
            processes=None,
            env={"CUDA_VISIBLE_DEVICES": ""},
        )
        for name in ("multi_gpu", "fsdp")
    }
    for job, kind in zip(jobs.values(), ["2 DDP", "2 FSDP"], strict=True):
        assert kind in job.wait().ok().out and "no GPU found" in job.wait().out
    assert_close(tmp_path / "fsdp", tmp_path / "multi_gpu")


def test_two_processes_are_two_or_an_error(run):
    result = command("accelerate", "launch", "--cpu", "--num_processes=2", "train.py", TOY, f"run.dir={run}")
    assert "multi_cpu.yaml" in result.err and result.statuses != [0] and not run.exists()


def test_a_mistake_under_the_launcher_is_told_once(run):
    result = command(*launcher("multi_cpu"), "optim.rate=1", f"run.dir={run}")
    assert result.err.count("unknown key optim.rate") == 1 and result.statuses != [0] and not run.exists()


def test_a_killed_rank_comes_back_under_max_restarts_without_a_run_dir(elsewhere):
    settings = [TOY, "model.dropout=0.2", "task.step_seconds=0.05"]
    job = Job(*launcher("multi_cpu", "--max_restarts=1"), *settings, processes=None, cwd=elsewhere)
    wait_until(lambda: list(elsewhere.glob("runs/*/checkpoints/step-10")), 120, job)
    next(each for each in job.family()[1:] if each.environ().get("RANK") == "1").kill()
    job.wait().ok()
    (run,) = (elsewhere / "runs").iterdir()
    train(elsewhere / "unbroken", *settings, processes=2).ok()
    assert outcome(run) == outcome(elsewhere / "unbroken")
    assert json.loads((run / "launches.jsonl").read_text().splitlines()[1])["step"] >= 10


def test_a_run_folder_that_is_not_shared_is_refused(tmp_path):
    group = {"WORLD_SIZE": "2", "LOCAL_RANK": "0", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
    jobs = []
    for rank in "01":
        (tmp_path / rank).mkdir()
        jobs.append(
            Job(
                "train.py",
                f"--config={ROOT}/tests/toy.yaml",
                "run.dir=run",
                env=group | {"RANK": rank},
                cwd=tmp_path / rank,
            )
        )
    results = [job.wait() for job in jobs]
    assert [result.statuses for result in results] == [[2], [2]]
    assert "".join(result.err for result in results).count("all machines share") == 1
