"""However a run is interrupted, it ends with the bits of an unbroken one."""

import itertools
import json
import os
import random
import shutil
import subprocess
import sys
import time

import pytest

from ..launching import ROOT, TOY, assert_close, outcome, rows, script, start, summary, train, wait_until
from accelerate_template import load_config, load_task
from accelerate_template.readers.records import Source
from accelerate_template.readers.stream import Stream
from accelerate_template.store.checkpoint import is_intact

NOISY = [TOY, "model.dropout=0.2", "task.augment=true", "data.workers=2", "train.micro_batch_size=9"]
KILLS = int(os.environ.get("KILLS", 3))  # for each layout


@pytest.mark.slow
@pytest.mark.parametrize(("processes", "fsdp"), [(1, False), (2, False), (3, False), (2, True)])
def test_sigkill_at_any_instant(processes, fsdp, tmp_path):
    settings = [*NOISY, f"train.steps={15 * KILLS}", "checkpoint.every=2", "log.every=3", f"distributed.fsdp={fsdp}"]
    settings += ["task.step_seconds=0.01", "model.batch_norm=true"]
    start(tmp_path / "unbroken", *settings, processes=processes).wait(80 * KILLS).ok()
    run, generator, landed = tmp_path / "killed", random.Random(processes), []
    for moment in itertools.islice(itertools.cycle(["anywhere", ".partial-step-*", ".partial-[0-9]*"]), KILLS):
        launches, leftovers = run / "launches.jsonl", set(run.glob("checkpoints/.partial-*"))
        job = start(run, *settings, processes=processes)
        wait_until(lambda: launches.exists() and launches.read_text().count("\n") > len(landed), job=job)  # noqa: B023
        victims, deadline = job.family(), time.monotonic() + 60
        if moment == "anywhere":
            time.sleep(generator.uniform(0, 0.3))
        else:  # while a checkpoint is written, or an old one removed; either is over in a millisecond
            last = len(rows(run)) + 3
            while not set(run.glob(f"checkpoints/{moment}")) - leftovers and time.monotonic() < deadline:
                if (run / "metrics.jsonl").exists() and (run / "metrics.jsonl").read_text().count("\n") > last:
                    break
        victims[0].kill()
        assert job.kill().statuses[0] == -9
        landed.append(bool(set(run.glob("checkpoints/.partial-*")) - leftovers))
        assert all(map(is_intact, run.glob("*/step-*")))
    print(f"{len(landed)} kills, {sum(landed)} of them inside a write or a clean-up")
    start(run, *settings, processes=processes).wait(80 * KILLS).ok()
    assert outcome(run) == outcome(tmp_path / "unbroken")
    assert not list(run.rglob(".partial-*"))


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


def test_a_run_folder_of_format_1_opens_and_continues(run, tmp_path):
    shutil.copytree(ROOT / "tests/releases/v0_1/runs/table", run)
    settings = [f"--config={run / 'config.yaml'}"]
    assert load_task(run, "best").classes == list(range(10))
    found = json.loads(script("eval.py", run).ok().out)
    assert found["val/loss"] == pytest.approx(summary(run)["metrics"]["val/loss"], rel=1e-5)
    train(run, *settings, "run.time_limit=null").ok()
    train(tmp_path / "unbroken", *settings, "run.time_limit=null").ok()
    assert_close(run, tmp_path / "unbroken", 1e-4)


def test_a_run_that_was_cut_off_between_its_last_two_saves_finishes_whole(run):
    train(run, TOY).ok()
    before = outcome(run)
    shutil.rmtree(run / "checkpoints" / "step-40")
    (run / "summary.json").unlink()
    assert "continuing from step 40" in train(run, TOY).ok().out
    assert outcome(run) == before and is_intact(run / "checkpoints" / "step-40")


def test_a_later_format_is_refused_and_left_alone(run):
    train(run, TOY, "run.time_limit=0.001").ok()
    (run / "task.json").write_text((run / "task.json").read_text().replace('"format": 3', '"format": 4'))
    train(run, TOY).refused("has format 4")
    assert summary(run)["step"] == 1


def test_a_stream_resumed_three_times_gives_the_batches_of_an_unbroken_one(tmp_path, monkeypatch):
    for shard in range(4):
        (tmp_path / f"{shard}.jsonl").write_text("".join(f'{{"n": {shard * 25 + n}}}\n' for n in range(25)))
    config = load_config(overrides=[f"data.path={tmp_path}", "data.shuffle_buffer=20", "data.streaming=true"])

    def take(count, position=None):
        draws = list(itertools.islice(Stream(config).draws(8, position), count))
        return [source[int(i)]["n"] for source, indices, *_ in draws for i in indices], json.dumps(draws[-1][2])

    unbroken, resumed, position = take(30)[0], [], "null"
    for count in (4, 1, 13, 12):
        numbers, position = take(count, json.loads(position))
        resumed += numbers
    assert resumed == unbroken and unbroken[:96] != unbroken[96:192] != sorted(unbroken[96:192])
    assert sorted(unbroken[:96]) == sorted(unbroken[96:192]) == list(range(4, 100))  # 4 are held out

    stream, opened, shard = Stream(config), [], Source.shard
    monkeypatch.setattr(Source, "shard", lambda self, index: opened.append(index) or shard(self, index))
    next(stream.draws(2, [1000, 3, 0, 0]))
    assert len(opened) == 1


def test_a_run_records_its_code_and_no_secret(run, tmp_path):
    project = tmp_path / "project"
    project.mkdir()
    (project / "notes.py").write_text("rate = 1\n")
    identity = ["-c", "user.name=test", "-c", "user.email=test@example.org"]
    for words in (["init"], ["add", "."], [*identity, "commit", "-m", "first"]):
        subprocess.run(["git", *words], cwd=project, check=True, capture_output=True)
    (project / "notes.py").write_text("rate = 2\napi_key = " + "'hunter22'\nlogin('from-the-environment')\n")
    (project / "new_task.py").write_text("fresh = True\n")
    settings = [f"--config={ROOT / 'tests/toy.yaml'}", "train.steps=1"]
    train(run, *settings, cwd=project, env=dict.fromkeys(["MY_TOKEN"], "from-the-environment")).ok()
    launch = json.loads((run / "launches.jsonl").read_text())
    patch = (run / launch["uncommitted"]).read_text()
    assert "+rate = 2" in patch and "+fresh = True" in patch and "hunter22" not in patch and "from-the" not in patch
    assert launch["commit"] == subprocess.check_output(["git", "rev-parse", "HEAD"], cwd=project, text=True).strip()
    assert "train.steps=1" in launch["command"] and launch["packages"]["torch"] and launch["python"] in sys.version
