"""However a run is interrupted, it ends with the bits of an unbroken one."""

import itertools
import os
import random
import shutil
import time

import pytest

from tests.launching import TOY, Job, outcome, start, train, wait_until

from accelerate_template.log.launches import read_launches
from accelerate_template.store.checkpoint import is_intact

NOISY = [TOY, "model.dropout=0.2", "task.augment=true", "data.workers=2", "train.micro_batch_size=9"]


KILLS = int(os.environ.get("KILLS", 3))  # for each layout


@pytest.mark.slow
@pytest.mark.parametrize(
    ("processes", "setting"), [(1, "fsdp=false"), (3, "overlap=false"), (3, "overlap=true"), (2, "fsdp=true")]
)
def test_sigkill_at_any_instant(processes, setting, tmp_path):
    settings = [*NOISY, f"train.steps={15 * KILLS}", "checkpoint.every=2", "log.every=3", f"distributed.{setting}"]
    settings += ["task.step_seconds=0.01", "model.batch_norm=true"]
    start(tmp_path / "unbroken", *settings, processes=processes).wait(80 * KILLS).ok()
    run, generator = tmp_path / "killed", random.Random(processes)
    moments = itertools.islice(itertools.cycle(["anywhere", "write", "clean-up"]), KILLS)
    for number, moment in enumerate(moments, 1):
        leftovers = set(run.glob("*/.partial-*"))
        words = ["tests/support/pausing.py", "train.py", *settings, f"run.dir={run}"]
        job = Job(*words, processes=processes, env={"PAUSE_IN": moment})
        if moment == "anywhere":
            wait_until(lambda: len(read_launches(run)) == number, job=job)  # noqa: B023
            time.sleep(generator.uniform(0, 0.3))
        else:
            wait_until(lambda: "paused" in job.logs[0].read_text(), job=job)  # noqa: B023
        assert job.kill().statuses[0] == -9
        assert set(run.glob("*/.partial-*")) - leftovers or moment == "anywhere", f"no kill inside a {moment}"
        assert all(map(is_intact, run.glob("*/step-*")))
    start(run, *settings, processes=processes).wait(80 * KILLS).ok()
    assert outcome(run) == outcome(tmp_path / "unbroken")
    assert not list(run.rglob(".partial-*"))


@pytest.mark.slow
@pytest.mark.parametrize("damage", ["truncated", "changed", "state", "missing", "all"])
def test_a_damaged_checkpoint_and_a_torn_line_are_survived(damage, run, tmp_path):
    settings = [*NOISY, "checkpoint.best_metric=null", "data.workers=0"]
    train(tmp_path / "unbroken", *settings).ok()
    train(run, *settings, env={"TROUBLE": "exception"})
    file = run / "checkpoints" / "step-20" / ("state.json" if damage == "state" else "tensors.safetensors")
    content = file.read_bytes()
    file.write_bytes(content[:-9] + (b"" if damage == "truncated" else bytes(9)))
    if damage == "missing":
        file.unlink()
    if damage == "all":
        (run / "checkpoints" / "step-10" / "SHA256SUMS").write_bytes(b"\xff")
    with (run / "metrics.jsonl").open("a") as metrics:
        metrics.write('{"step": 21, "train/lo')
    if damage == "all":
        before = {path: path.read_bytes() for path in run.rglob("*") if path.is_file()}
        train(run, *settings).refused("every checkpoint", "damaged")
        assert before == {path: path.read_bytes() for path in run.rglob("*") if path.is_file()}
        return
    assert "step-20 is damaged" in train(run, *settings).ok().err
    assert outcome(run) == outcome(tmp_path / "unbroken")


@pytest.mark.slow
def test_a_run_that_was_cut_off_between_its_last_two_saves_finishes_whole(run):
    train(run, TOY).ok()
    before = outcome(run)
    shutil.rmtree(run / "checkpoints" / "step-40")
    (run / "summary.json").unlink()
    assert "continuing from step 40" in train(run, TOY).ok().out
    assert outcome(run) == before and is_intact(run / "checkpoints" / "step-40")
