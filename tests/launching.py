"""Runs the scripts as real processes, and reads what they wrote."""

import json
import multiprocessing
import os
import runpy
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import psutil
import pytest
from safetensors.torch import load_file

ROOT = Path(__file__).parents[1]
BIN = Path(sys.executable).parent
# selftests: begin
TOY = "--config=tests/toy.yaml"
# selftests: end
# Each process is forked from one that has done the slow imports.
SERVER = multiprocessing.get_context("forkserver")
PRELOADED = ["train", "torch._dynamo", "pytest"]
# readers: begin
PRELOADED += ["datasets"]
# readers: end
SERVER.set_forkserver_preload(PRELOADED)


class Result(NamedTuple):
    statuses: list
    out: str
    err: str

    def ok(self):
        assert not any(self.statuses), f"{self.statuses}\n{self.out}\n{self.err}"
        return self

    def refused(self, *words, status=2):
        assert set(self.statuses) == {status}, f"{self.statuses}\n{self.out}\n{self.err}"
        assert self.err.count("error: ") == 1 and "Traceback" not in self.err, self.err
        assert all(str(word) in self.err for word in words), self.err
        return self


def _become(argv, env, cwd, logs):
    os.environ.clear()
    os.environ.update(env)
    os.chdir(cwd)
    for descriptor, log in enumerate(logs, 1):
        os.dup2(os.open(log, os.O_WRONLY | os.O_APPEND), descriptor)
    sys.argv = argv
    runpy.run_path(str(ROOT / argv[0]), run_name="__main__")


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


class Job:
    """A script on the CPU, on so many ranks; or with `processes=None` any command."""

    started = []

    def __init__(self, *argv, processes=1, env=None, cwd=ROOT):
        argv = list(map(str, argv))
        env = {name: value for name, value in {**os.environ, **(env or {})}.items() if value is not None}
        self.scratch = tempfile.TemporaryDirectory()
        self.logs = [Path(self.scratch.name, name) for name in ("out", "err")]
        with self.logs[0].open("a") as out, self.logs[1].open("a") as err:
            if processes is None:
                env.pop("ACCELERATE_USE_CPU", None)  # as when the command is typed
                env["PATH"] = f"{BIN}{os.pathsep}{env['PATH']}"
                self.ranks = [
                    subprocess.Popen(argv, env=env, cwd=cwd, stdin=subprocess.DEVNULL, stdout=out, stderr=err)
                ]
        if processes:
            group = {"WORLD_SIZE": str(processes), "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
            own = [{**group, "RANK": str(rank), "LOCAL_RANK": str(rank)} for rank in range(processes)]
            envs = [{"ACCELERATE_USE_CPU": "true", **(each if processes > 1 else {}), **env} for each in own]
            self.ranks = [SERVER.Process(target=_become, args=(argv, each, cwd, self.logs)) for each in envs]
            for rank in self.ranks:
                rank.start()
        Job.started.append(self)

    def statuses(self):
        return [rank.poll() if isinstance(rank, subprocess.Popen) else rank.exitcode for rank in self.ranks]

    def wait(self, seconds=240):
        wait_until(lambda: None not in self.statuses(), seconds, self)
        return Result(self.statuses(), *(log.read_text() for log in self.logs))

    def reach(self, run, step):
        wait_until(lambda: any(row["step"] >= step for row in rows(run)) or None not in self.statuses(), 120, self)
        assert None in self.statuses(), self.wait()
        return self

    def family(self):
        found = []
        for rank, status in zip(self.ranks, self.statuses(), strict=True):
            with suppress(psutil.Error):
                found += [psutil.Process(rank.pid), *psutil.Process(rank.pid).children(True)] if status is None else []
        return found

    def kill(self):
        for process in self.family():
            with suppress(psutil.Error):
                process.kill()
        return self.wait()

    @classmethod
    def end_all(cls):
        while cls.started:
            cls.started.pop().kill()


def wait_until(condition, seconds=60, job=None):
    deadline = time.monotonic() + seconds
    while not condition():
        if time.monotonic() > deadline:
            pytest.fail(f"waited {seconds} s in vain\n" + "".join(log.read_text() for log in (job.logs if job else [])))
        time.sleep(0.005)


def script(*argv, **options):
    return Job(*argv, **options).wait()


def command(*argv, **options):
    return Job(*argv, processes=None, **options).wait(600)


def start(run, *settings, **options):
    return Job("train.py", f"run.dir={run}", *settings, **options)


def train(run, *settings, **options):
    return start(run, *settings, **options).wait()


def launcher(name, *flags):
    return ["accelerate", "launch", "--config_file", f"accelerate_configs/{name}.yaml", *flags, "train.py"]


def summary(run):
    return json.loads((run / "summary.json").read_text())


def rows(run):
    with suppress(FileNotFoundError):
        return [json.loads(line) for line in (run / "metrics.jsonl").read_text().split("\n")[:-1]]
    return []


def curve(run, key="train/loss"):
    return [row[key] for row in rows(run) if key in row]


def outcome(run):
    """All that two equal runs have in common, down to the bits."""
    weights = {file.name: file.read_bytes() for file in run.glob("*.safetensors")}
    assert summary(run)["status"] == "finished" and weights
    timed = ("speed/", "train_seconds", "memory/")
    return weights, [{key: value for key, value in row.items() if not key.startswith(timed)} for row in rows(run)]


def assert_close(run, other, tolerance=1e-5):
    for ours, theirs in zip(outcome(run)[1], outcome(other)[1], strict=True):
        assert ours.keys() == theirs.keys()
        for key, value in ours.items():
            assert value == theirs[key] or value == pytest.approx(theirs[key], rel=tolerance, abs=tolerance), key
    for file in run.glob("*.safetensors"):
        ours, theirs = load_file(file), load_file(other / file.name)
        assert ours.keys() == theirs.keys()
        assert max((ours[key] - theirs[key]).abs().max() for key in ours) < tolerance * 10
