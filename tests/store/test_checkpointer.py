import psutil
import pytest

from tests.launching import TOY, Job, assert_close, command, outcome, script, start, summary, train, wait_until
from tests.support import idioms
from tests.support.idioms import STEPS
from tests.support.launches import FSDP, as_if_large, here

from accelerate_template.store.checkpoint import Checkpoint, is_intact


def test_latest_and_best_are_separate_and_patience_ends_the_run(run):
    train(run, TOY, "checkpoint.best_mode=max", "train.patience=2", "checkpoint.keep=1").ok()
    assert (summary(run)["status"], summary(run)["step"], summary(run)["best"]["step"]) == ("finished", 30, 10)
    assert sorted(str(path.relative_to(run)) for path in run.glob("*/step-*")) == [
        "best/step-10",
        "checkpoints/step-30",
    ]


@pytest.mark.slow
def test_a_run_goes_from_three_shards_to_two_to_none_and_survives_a_lost_one(run, tmp_path):
    settings = [TOY, "checkpoint.best_metric=null"]
    train(tmp_path / "unbroken", *settings).ok()
    train(run, *settings, FSDP, processes=3, env={"TROUBLE": "exception"})
    sizes = [file.stat().st_size for file in sorted(run.glob("checkpoints/step-20/tensors-*"))]
    assert (
        len(sizes) == 2
        and max(sizes) < (tmp_path / "unbroken/checkpoints/step-40/tensors.safetensors").stat().st_size * 0.7
    )
    (run / "checkpoints" / "step-20" / "tensors-1.safetensors").unlink()
    result = train(run, *settings, FSDP, "run.time_limit=0.001", processes=2).ok()
    assert "step-20 is damaged" in result.err and summary(run)["step"] == 11
    train(run, *settings).ok()
    assert_close(run, tmp_path / "unbroken")


@pytest.mark.slow
def test_a_checkpoint_that_is_latest_and_best_is_written_once(run):
    train(run, TOY, "train.steps=10", FSDP, processes=2).ok()
    assert all(file.samefile(run / "best/step-10" / file.name) for file in run.glob("checkpoints/step-10/*"))
    assert command("sha256sum", "-c", "SHA256SUMS", cwd=run / "best/step-10").ok().out.count("OK") == 3


@pytest.mark.slow
@pytest.mark.skipif(not hasattr(psutil.Process, "rlimit"), reason="needs Linux")
def test_one_processs_disk_error_ends_all_with_its_cause(run):
    settings = [TOY, FSDP, "model.width=128", "task.step_seconds=0.02"]
    job = start(run, *settings, processes=2).reach(run, 12)
    wait_until((run / "checkpoints" / "step-10").exists)
    psutil.Process(job.ranks[1].pid).rlimit(psutil.RLIMIT_FSIZE, (50_000, 50_000))
    job.wait(60).refused("cannot write", "File too large", status=1)
    assert summary(run)["status"] == "failed" and all(map(is_intact, run.glob("*/step-*")))
    assert "continuing from step" in train(run, *settings, processes=2).ok().out
    assert outcome(run) and not list(run.rglob(".partial-*"))


@pytest.mark.slow
@pytest.mark.parametrize("rank", ["0", "1"])
def test_no_save_trips_the_timeout_however_slow_the_disk(rank, run):
    settings = [TOY, FSDP, "train.steps=2", "checkpoint.every=1", "ema.decay=null", "distributed.timeout=5"]
    as_if_large("train.py", *settings, f"run.dir={run}", processes=2, env={"SLOW_RANK": rank}).ok()
    assert summary(run)["status"] == "finished" and summary(run)["wall_seconds"] > 14


@pytest.mark.slow
def test_a_process_does_not_touch_a_checkpoint_after_it_has_reported_its_shard(run):
    as_if_large("train.py", TOY, FSDP, "train.steps=1", f"run.dir={run}", processes=2, env={"LATE_RANK": "1"}).ok()
    assert is_intact(run / "checkpoints" / "step-1")


@pytest.mark.slow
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


@pytest.mark.slow
def test_kept_checkpoints_are_never_removed(run):
    settings = ["checkpoint.every=3", "checkpoint.keep=1"]
    here(run, idioms.Base, *settings, "checkpoint.keep_every=5", "train.steps=12")
    here(run, idioms.Base, *settings, "run.allow_changes=true")
    assert sorted(int(path.name[5:]) for path in (run / "checkpoints").iterdir()) == [5, 10, STEPS]


@pytest.mark.slow
def test_a_checkpoint_by_wall_time_is_agreed_on_by_all_processes(run):
    settings = ["checkpoint.every=999", "checkpoint.keep=99", "checkpoint.every_time=0.25s", "task.step_seconds=0.05"]
    train(run, TOY, *settings, "distributed.fsdp=true", processes=2).ok()
    assert 5 <= len(list((run / "checkpoints").iterdir())) < 40


@pytest.mark.slow
@pytest.mark.parametrize(("processes", "layout"), [(2, ["seed=0"]), (2, [FSDP]), (4, [FSDP, "distributed.replicas=2"])])
def test_on_nfs_a_run_starts_saves_is_killed_and_ends_exactly(processes, layout, tmp_path):
    settings, run = [TOY, *layout, "train.steps=24", "checkpoint.every=2"], tmp_path / "new" / "run"
    train(tmp_path / "unbroken", *settings, processes=processes).ok()
    launch = ["tests/support/nfs_client.py", "train.py", *settings, f"run.dir={run}"]
    Job(*launch, processes=processes, env={"SHARED": str(tmp_path)}).reach(run, 9).kill()
    script(*launch, processes=processes, env={"SHARED": str(tmp_path)}).ok()
    assert outcome(run) == outcome(tmp_path / "unbroken")
    assert summary(run)["wall_seconds"] < summary(tmp_path / "unbroken")["wall_seconds"] + 25  # NFS remembers for 30


def test_the_stand_in_for_nfs_remembers_a_missing_name(tmp_path):
    (tmp_path / "look.py").write_text(
        "import os\nname = os.environ['SHARED'] + '/late'\nos.path.exists(name), open(name, 'w')\n"
        "print(os.path.exists(name), os.listdir(os.environ['SHARED']) and os.path.exists(name))\n"
    )
    env = {"SHARED": str(tmp_path), "RANK": "1"}
    assert script("tests/support/nfs_client.py", tmp_path / "look.py", env=env).ok().out == "False True\n"


@pytest.mark.slow
def test_a_rank_that_dies_while_another_waits_for_it_is_not_waited_for(run):
    slow = {"SLOW_IN": "after_eval", "SLOW_RANK": "1", "SLOW_FOR": "999"}
    job = Job(
        "train.py", TOY, FSDP, "task._target_=tests.support.awkward.SlowOnOne", f"run.dir={run}", processes=2, env=slow
    )
    wait_until(lambda: "pausing" in job.logs[0].read_text(), job=job)
    job.ranks[1].kill()
    assert "lost contact" in job.wait(60).err and summary(run)["status"] == "failed"  # the timeout is ten minutes
