"""Runs in a bucket, on machines that share nothing else."""

import json
import os
import random
import shutil
import sys
import time

import pytest
import yaml

from tests import stand_ins
from tests.launching import ROOT, TOY, Job, assert_close, free_port, outcome, rows, script, summary, train
from tests.run.test_going_on import Hungry
from tests.support import idioms, stateful, streams
from tests.support.buckets import CREDENTIALS, Bucket, s3_server
from tests.support.launches import FSDP, many, words
from tests.support.releases import copy_of, stored

pytestmark = pytest.mark.slow
KILLS = int(os.environ.get("KILLS", 3))
NOISY = [
    TOY,
    "model.dropout=0.2",
    "task.augment=true",
    "train.micro_batch_size=25",
    "checkpoint.every=4",
    "log.every=2",
]
COMMIT = r"checkpoints/step-\d+/SHA256SUMS"
SHORT_LEASE = {"LEASE_SECONDS": "3"}  # for a launch that is taken over; its renewals keep the server busy
STOP = "run.time_limit=1e-9"


@pytest.fixture(scope="session")
def server():
    with s3_server() as address:
        yield address


@pytest.fixture
def bucket(server, tmp_path, monkeypatch):
    bucket = Bucket(server)
    for name, value in (bucket.env | {"XDG_CACHE_HOME": str(tmp_path / "disk")}).items():
        monkeypatch.setenv(name, value)
    yield bucket
    bucket.shutdown()


def launch(bucket, *settings, run="a", **options):
    return script("train.py", *settings, f"run.dir={bucket.url}/{run}", **options)


def on_machines(count, disks, *argv, env=None, **options):
    """Each has a disk of its own, which is empty."""
    shutil.rmtree(disks, ignore_errors=True)
    group = {"WORLD_SIZE": str(count), "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port()), "LOCAL_RANK": "0"}
    envs = [group | {"RANK": str(rank), "XDG_CACHE_HOME": f"{disks}/{rank}"} for rank in range(count)]
    return [Job(*argv, env=own | (env or {}), **options) for own in envs]


def steps_saved(bucket, run="a"):
    return [
        int(name.split("/")[1][5:]) for name in bucket.names(run) if name.startswith("checkpoints/") and "SHA" in name
    ]


def local_files(disk):
    return [file for file in disk.rglob("*") if file.is_file() and file.suffix != ".lock"]


def test_a_run_in_a_bucket_has_the_files_of_one_in_a_folder_and_every_script_takes_it(bucket, run, tmp_path):
    settings, url = ["train.steps=40", "checkpoint.every=10", "eval.every=20"], f"{bucket.url}/runs/a"
    train(run, *settings).ok()
    result = launch(bucket, *settings, run="runs/a").ok()
    assert f"in {url}" in result.out and "@remote" not in result.out and not result.err
    copy = bucket.download("runs/a", tmp_path / "copy")
    names = [{str(file.relative_to(each)) for file in local_files(each) if file.name[0] != "."} for each in (run, copy)]
    assert names[0] == names[1] and outcome(copy) == outcome(run)
    assert not any(
        secret.encode() in file.read_bytes() for secret in CREDENTIALS.values() for file in local_files(copy)
    )
    assert "finished" in launch(bucket, *settings, run="runs/a").ok().out

    def large_files():
        return {key.removeprefix("runs/a/") for key in bucket.fetched() if key.endswith(".safetensors")}

    assert not large_files()
    assert json.loads(script("eval.py", url).ok().out)["val/loss"] == summary(run)["metrics"]["val/loss"]
    assert large_files() == {"model.safetensors"} and "evaluations.jsonl" in bucket.names("runs/a")
    script("export.py", f"{url}/checkpoints/step-30", "--output", tmp_path / "export").ok()
    assert large_files() == {"checkpoints/step-30/tensors.safetensors"}
    bucket.files.put(str(ROOT / "data/digits.csv"), f"{bucket.url}/digits.csv")
    script("predict.py", url, f"{bucket.url}/digits.csv", "--weights=best", "--output", tmp_path / "labels.csv").ok()
    assert (
        large_files() == {"best/step-40/tensors.safetensors"}
        and (tmp_path / "labels.csv").read_text().count("\n") == 1798
    )
    assert "agrees with the log" in launch(bucket, *settings, "run.replay=40", run="runs/a").ok().out

    launch(bucket, *settings, f"run.branch_from={url}/checkpoints/step-30", run="runs/branch").ok()
    assert outcome(bucket.download("runs/branch", tmp_path / "branch")) == outcome(run)
    assert summary(tmp_path / "branch")["branched_from"] == f"{url}/checkpoints/step-30"
    train(tmp_path / "child", f"train.init_from={url}", "train.steps=1", "optim.lr=0").ok()
    assert outcome(tmp_path / "child")[0]["model.safetensors"] == outcome(run)[0]["model.safetensors"]
    bucket.fetched()
    table = script("report.py", f"{bucket.url}/runs", run, "--html", tmp_path / "page.html").ok().out
    assert table.count("finished") == 2 + 3 and f"{bucket.url}/runs/branch" in table and not large_files()


@pytest.mark.parametrize("layout", ["distributed.overlap=true", FSDP])
def test_two_machines_that_are_killed_and_wiped_end_as_an_unbroken_run(layout, bucket, run, tmp_path):
    settings, generator = [*NOISY, layout, f"train.steps={12 * KILLS + 8}", "task.step_seconds=0.02"], random.Random(0)
    train(run, *settings, processes=2).ok()
    argv = ["train.py", *settings, f"run.dir={bucket.url}/a"]
    for kill in range(KILLS):
        jobs = on_machines(2, tmp_path / "disks", *argv, env=SHORT_LEASE)
        bucket.wait_for_upload(COMMIT, jobs[0])
        bucket.holds = ["tensors", "", "SHA256SUMS"][kill % 3]
        assert bucket.held.wait(60) if bucket.holds else not time.sleep(generator.uniform(0, 0.15))
        assert -9 in [job.kill().statuses[0] for job in jobs]
        bucket.holds = bucket.held.clear() or ""
    for name in bucket.names("a"):  # one by one, as SeaweedFS refuses to copy a folder
        bucket.files.cp_file(f"{bucket.url}/a/{name}", f"{bucket.url}/alone/{name}")
    bucket.fetched()
    for job in on_machines(2, tmp_path / "disks", sys.executable, *argv, processes=None):  # a fork would skip atexit
        job.wait(100 * KILLS).ok()
    assert sum(key.endswith("/tensors.safetensors") for key in bucket.fetched()) == 2  # once for each machine
    assert outcome(bucket.download("a", tmp_path / "copy")) == outcome(run) and not [*tmp_path.glob("disks/**/step-*")]
    assert {name.split("/")[1] for name in bucket.names("a") if "checkpoints/" in name} == {
        each.name for each in run.glob("checkpoints/*")
    }
    launch(bucket, *settings, "checkpoint.every=999", run="alone").ok()
    assert_close(bucket.download("alone", tmp_path / "alone"), run, 1e-4)


def test_a_store_that_drops_delays_and_refuses_changes_nothing(bucket, run, tmp_path):
    settings = [*NOISY, "train.steps=12"]
    train(run, *settings).ok()
    bucket.faults = 0.12
    for limit in (STOP, "seed=0"):
        launch(bucket, *settings, limit).ok()
    assert outcome(bucket.download("a", tmp_path / "copy")) == outcome(run) and sorted(steps_saved(bucket)) == [8, 12]


def test_a_store_that_is_down_delays_the_end_of_the_run(bucket, tmp_path):
    job = Job("train.py", TOY, "task.step_seconds=0.05", "checkpoint.every=10", f"run.dir={bucket.url}/a")
    bucket.wait_for_upload("summary.json", job)
    bucket.always = "drop"
    time.sleep(6)
    assert job.statuses() == [None] and "finished" not in job.logs[0].read_text()
    bucket.always = ""
    job.wait().ok()
    assert summary(bucket.download("a", tmp_path / "copy"))["status"] == "finished"
    assert sorted(steps_saved(bucket)) == [30, 40]


def test_a_second_launch_is_refused_while_the_first_lives_and_takes_over_if_it_only_seems_dead(bucket):
    settings = [TOY, "train.steps=99999", "task.step_seconds=0.02", "checkpoint.every=20", "checkpoint.keep=999"]
    first = Job("train.py", *settings, f"run.dir={bucket.url}/a", env=SHORT_LEASE)
    bucket.wait_for_upload(COMMIT, first)
    launch(bucket, *settings).refused(f"{bucket.url}/a is in use by another launch")
    bucket.detains = "summary.json"
    assert bucket.held.wait(60)
    first.family()[0].suspend()
    launch(bucket, *settings, STOP).ok()
    before = bucket.contents("a")
    bucket.let_go.set()
    first.family()[0].resume()
    first.wait().refused("has taken", status=1)
    assert bucket.contents("a") == before and json.loads(before["summary.json"])["status"] == "stopped"


def test_what_is_wrong_with_a_url_is_one_message_before_the_first_step(bucket, tmp_path):
    if "S3_ENDPOINT" not in os.environ:  # SeaweedFS makes a missing bucket
        script("train.py", TOY, "run.dir=s3://no-such-bucket/a").refused("s3://no-such-bucket/a does not exist")
    script("train.py", TOY, "run.dir=simplecache::s3://bucket/a").refused("is no folder")
    script("train.py", TOY, "run.dir=abfs://bucket/a").refused("needs a driver")
    script("train.py", TOY, "run.dir=s3://name:" + "hunter2hunter2@bucket/a").refused("no password")
    script("train.py", f"data.path={bucket.url}/none.csv", f"run.dir={bucket.url}/a").refused("none.csv: no such")
    bucket.files.pipe(f"{bucket.url}/mine/model.safetensors", b"mine")
    launch(bucket, TOY, run="mine").refused("would overwrite its model.safetensors")
    bucket.always = "forbid"
    launch(bucket, TOY).refused("cannot use", "InvalidAccessKeyId")
    assert not (ROOT / "s3:").exists() and not bucket.names("a")


def test_a_run_that_is_copied_in_and_out_continues_and_a_damaged_checkpoint_is_set_aside(bucket, run, tmp_path):
    *_, limit = copy_of(3, "one-stopped", run)
    bucket.files.put(f"{run}/", f"{bucket.url}/a/", recursive=True)
    for _ in range(2):
        launch(bucket, f"--config={run}/config.yaml", STOP).ok()
    bucket.files.pipe(f"{bucket.url}/a/checkpoints/step-{max(steps_saved(bucket))}/tensors.safetensors", b"torn")
    assert "is damaged" in launch(bucket, f"--config={run}/config.yaml", STOP).ok().err
    assert any("damaged-step" in name for name in bucket.names("a"))
    train(copy := bucket.download("a", tmp_path / "copy"), f"--config={run}/config.yaml", limit).ok()
    assert_close(copy, stored(3, "one-finished"), 1e-4)


class Rotating(idioms.Base):
    """Keeps files of its own in the run folder, and renames one."""

    def after_step(self, done):
        (folder := self.run_info.dir / "own").mkdir(exist_ok=True)
        if (file := folder / "new.safetensors").exists():
            file.replace(folder / "old.txt")
        file.write_text(str(self.run_info.step))

    def evaluate(self):
        return {"old": float((self.run_info.dir / "own/old.txt").read_text())}


def test_a_tasks_own_files_come_back(bucket):
    for _ in range(3):
        launch(bucket, *words(Rotating, STOP)).ok()
    assert json.loads(script("eval.py", f"{bucket.url}/a").ok().out)["val/old"] == 1


def test_a_checkpoint_from_before_its_evaluation_is_replaced(bucket):
    settings = words(stateful.Signalled, "train.steps=6")
    for env, is_pending in [({"SIGNAL_IN": "step"}, True), ({}, False)]:
        launch(bucket, *settings, env=env).ok()
        state = json.loads(bucket.files.cat(f"{bucket.url}/a/checkpoints/step-6/state.json"))["state"]
        assert state["progress"]["is_pending"] == is_pending


def test_a_fault_on_the_second_machine_is_saved_and_remembered(bucket, tmp_path):
    bucket.bytes_a_second = 3e5
    argv = ["train.py", *words(Hungry, "train.micro_batch_size=auto"), f"run.dir={bucket.url}/a"]
    assert "Step 7 is saved" in [job.wait() for job in on_machines(2, tmp_path / "disks", *argv)][1].err
    copy = bucket.download("a", tmp_path / "copy")
    assert max(steps_saved(bucket)) == rows(copy)[-1]["step"] == 7 and summary(copy)["micro_batch_size"] == 3


def test_a_sweep_runs_in_a_bucket_and_repeats_nothing(bucket):
    argv = ["sweep.py", TOY, "train.steps=2", "seed=0,1", "--jobs=2", f"run.dir={bucket.url}/grid"]
    assert script(*argv).ok().out.count("finished") == 2 and "0 of them left" in script(*argv).ok().out
    assert {"seed=0/model.safetensors", "seed=1.log"} <= bucket.names("grid")


def test_data_at_a_url_trains_as_local_data_does_and_shards_are_fetched_as_they_are_read(bucket, run, tmp_path):
    bucket.files.put(
        f"{streams.write_shards(tmp_path / 'shards', [20] * 32)}/", f"{bucket.url}/shards/", recursive=True
    )
    bucket.files.put(str(ROOT / "data/digits.csv"), f"{bucket.url}/tables/digits.csv")
    runs = []
    for name, root, table in [
        ("near", tmp_path, ROOT / "data/digits.csv"),
        ("far", bucket.url, f"{bucket.url}/tables"),
    ]:
        more = [f"data.path={root}/shards/*.txt", "eval.splits=[]", "data.lanes=4", "train.steps=7", "data.workers=1"]
        runs += [streams.words(streams.Sharded, tmp_path / name, *more, limit) for limit in (STOP, "seed=0")]
        runs.append([f"data.path={table}", "train.steps=5", f"run.dir={tmp_path}/{name}-table"])
    many(1, *runs).ok()
    assert outcome(tmp_path / "far") == outcome(tmp_path / "near") and outcome(tmp_path / "far-table") == outcome(
        tmp_path / "near-table"
    )
    assert 8 <= len({key for key in bucket.fetched() if key.startswith("shards/")}) <= 12
    bucket.files.pipe(f"{bucket.url}/shards/007.txt", b"00000001\n" * 20)
    script("train.py", *runs[3]).refused(f"{bucket.url}/shards/007.txt has changed")


@pytest.mark.parametrize("kind", ["jsonl", "parquet"])
def test_the_shipped_tasks_stream_from_a_url(kind, bucket, tmp_path):
    import pandas

    (folder := tmp_path / "text").mkdir()
    for shard in range(4):
        table = pandas.DataFrame({"text": [f"{shard} and {row} are numbers." for row in range(300)]})
        table.to_parquet(folder / f"{shard}.parquet") if kind == "parquet" else table.to_json(
            folder / f"{shard}.jsonl", orient="records", lines=True
        )
    bucket.files.put(f"{folder}/", f"{bucket.url}/text/", recursive=True)
    settings = [
        *stand_ins.lm(tmp_path),
        "data.streaming=true",
        "data.shuffle_buffer=200",
        "train.steps=3",
        "data.workers=1",
    ]
    for name, path in [("near", folder), ("far", f"{bucket.url}/text")]:
        train(tmp_path / name, "--config=configs/lm.yaml", *settings, "task.sample_length=0", f"data.path={path}").ok()
    assert outcome(tmp_path / "far") == outcome(tmp_path / "near")


def test_the_commands_of_the_skypilot_task_train_on_two_machines(bucket, tmp_path):
    task, project = yaml.safe_load((ROOT / "cloud/skypilot.yaml").read_text()), tmp_path / "project"
    (project / ".venv/bin").mkdir(parents=True)
    (project / ".venv/bin/activate").touch()
    for name in ("train.py", "accelerate_configs"):
        (project / name).symlink_to(ROOT / name)
    env = {"SKYPILOT_NUM_NODES": "2", "SKYPILOT_NUM_GPUS_PER_NODE": "0", "SKYPILOT_NODE_IPS": "127.0.0.1\n127.0.0.1"}
    env |= {
        "RUN_DIR": f"{bucket.url}/a",
        "ARGS": f"--config {ROOT}/tests/toy.yaml eval.splits=[val]",
        "PORT": str(free_port()),
    }
    own = [env | {"SKYPILOT_NODE_RANK": str(rank), "XDG_CACHE_HOME": f"{tmp_path}/{rank}"} for rank in range(2)]
    for job in [Job("bash", "-c", task["run"], processes=None, env=each, cwd=project) for each in own]:
        job.wait().ok()
    assert summary(bucket.download("a", tmp_path / "copy"))["world_size"] == 2
