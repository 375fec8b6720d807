"""For pytest: runs a project's scripts as real processes, and reads what they wrote."""

import gc
import json
import multiprocessing
import os
import runpy
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, ClassVar, NamedTuple, Self

import psutil
import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file

from ..project import project_root

ROOT, LIBRARY = project_root(), "accelerate_template"
BIN = Path(sys.executable).parent
HAS_GPU = torch.cuda.device_count() > 0  # `is_available` would start CUDA, which does not survive a fork
TIMED = ("speed/", "train_seconds", "memory/")  # the log's keys that differ between equal runs
DERIVED = {"examples", "items", "grad_norm_max", "grad_norm_max_step", "clip_share"}  # earlier releases lack them
BUSY = (psutil.STATUS_RUNNING, psutil.STATUS_SLEEPING)
# Each process on the CPU is forked from one that has done the slow imports.
SERVER = multiprocessing.get_context("forkserver")
OPTIONAL = {"readers": ["datasets"], "chat": ["peft", "transformers.generation.utils"]}  # by the folder that uses them
PRELOADED = ["accelerate", "pydantic.main", "torch._dynamo", __name__]
PRELOADED += [name for folder in OPTIONAL if (Path(__file__).parents[1] / folder).is_dir() for name in OPTIONAL[folder]]
SERVER.set_forkserver_preload(PRELOADED)


def pytest_configure(config: pytest.Config) -> None:
    """Keeps the tests off the network and out of the user's caches."""
    scratch = tempfile.mkdtemp(prefix="tests-")
    config.add_cleanup(lambda: shutil.rmtree(scratch, ignore_errors=True))
    os.environ.update(OMP_NUM_THREADS="1", HF_DATASETS_CACHE=scratch, HF_HUB_OFFLINE="1")
    os.environ.update(AWS_EC2_METADATA_DISABLED="true", AWS_ENDPOINT_URL="http://127.0.0.1:9")
    os.environ.update(WANDB_MODE="disabled", WANDB_ERROR_REPORTING="false", WANDB_BASE_URL="http://127.0.0.1:9")
    os.environ.update(
        WANDB_CONFIG_DIR=scratch, WANDB_CACHE_DIR=scratch, NETRC=f"{scratch}/netrc", XDG_STATE_HOME=scratch
    )
    os.environ.pop("WANDB_API_KEY", None)
    torch.set_num_threads(1)
    # `nohup` and `&` ignore these, and launched runs would inherit that. They do not inherit a handler.
    for number in (signal.SIGHUP, signal.SIGQUIT):
        if signal.getsignal(number) == signal.SIG_IGN:
            signal.signal(number, lambda *_: None)


@pytest.fixture(autouse=True)
def in_the_project(monkeypatch: pytest.MonkeyPatch, request: pytest.FixtureRequest) -> Iterator[None]:
    if not request.node.get_closest_marker("gpu"):  # the others start more processes than there may be GPUs
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "-1")
        monkeypatch.setenv("ACCELERATE_USE_CPU", "true")
    elif not HAS_GPU:
        pytest.skip("needs a CUDA GPU")
    monkeypatch.chdir(ROOT)
    yield
    Job.end_all()


@pytest.fixture
def run(tmp_path: Path) -> Path:
    return tmp_path / "run"


class Result(NamedTuple):
    statuses: list[int | None]
    out: str
    err: str

    def ok(self) -> Self:
        assert not any(self.statuses), f"{self.statuses}\n{self.out}\n{self.err}"
        return self

    def json(self) -> Any:
        """Returns the output, which must be JSON alone, but for the lines that gloo prints in torch 2.10."""
        return json.loads("".join(line for line in self.out.splitlines() if "peer ranks" not in line))

    def refused(self, *words: object, status: int = 2) -> Self:
        """Asserts one message, which has these words, and no traceback."""
        assert set(self.statuses) == {status}, f"{self.statuses}\n{self.out}\n{self.err}"
        assert self.err.count("error: ") == 1 and "Traceback" not in self.err, self.err
        assert all(str(word) in self.err for word in words), self.err
        return self


class Job:
    """A script on the CPU, on so many ranks; or with `processes=None` any command. A variable that is None is unset.

    With `project`, the script is that of another project, and runs there.
    """

    started: ClassVar[list["Job"]] = []

    def __init__(
        self,
        *argv: object,
        processes: int | None = 1,
        env: Mapping[str, str | None] | None = None,
        cwd: Path | None = None,
        project: Path = ROOT,
    ) -> None:
        cwd = cwd or project
        words = list(map(str, argv))
        variables = {name: value for name, value in {**os.environ, **(env or {})}.items() if value is not None}
        self.scratch = tempfile.TemporaryDirectory()
        self.logs = [Path(self.scratch.name, name) for name in ("out", "err")]
        self.ranks: list[Any] = []
        with self.logs[0].open("a") as out, self.logs[1].open("a") as err:
            if processes is None:
                variables.pop("ACCELERATE_USE_CPU", None)  # as when the command is typed
                variables["PATH"] = f"{BIN}{os.pathsep}{variables['PATH']}"
                streams: dict[str, Any] = {"stdin": subprocess.DEVNULL, "stdout": out, "stderr": err}
                self.ranks.append(subprocess.Popen(words, env=variables, cwd=cwd, **streams))
        group = {"WORLD_SIZE": str(processes), "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
        for rank in range(processes or 0):
            place = {**group, "RANK": str(rank), "LOCAL_RANK": str(rank)} if processes != 1 else {}
            own = {"ACCELERATE_USE_CPU": "true", **place, **variables}
            context: Any = SERVER if own["ACCELERATE_USE_CPU"] == "true" else multiprocessing.get_context("spawn")
            self.ranks.append(context.Process(target=_become, args=(project, words, own, cwd, self.logs)))
            self.ranks[-1].start()
        Job.started.append(self)

    def statuses(self) -> list[int | None]:
        return [rank.poll() if isinstance(rank, subprocess.Popen) else rank.exitcode for rank in self.ranks]

    def wait(self, seconds: float = 240) -> Result:
        wait_until(lambda: None not in self.statuses(), seconds, self)
        return Result(self.statuses(), *(log.read_text() for log in self.logs))

    def reach(self, run: Path, step: int) -> Self:
        """Waits until the run has logged that step, and is still going."""
        wait_until(lambda: any(row["step"] >= step for row in rows(run)) or None not in self.statuses(), 120, self)
        assert None in self.statuses(), self.wait()
        return self

    def family(self) -> list[psutil.Process]:
        found = []
        for rank, status in zip(self.ranks, self.statuses(), strict=True):
            with suppress(psutil.Error):
                found += [psutil.Process(rank.pid), *psutil.Process(rank.pid).children(True)] if status is None else []
        return found

    def kill(self) -> Result:
        """Stops every process before it kills any, as one that still ran could start another that outlives it."""
        stopped: list[psutil.Process] = []
        while running := [process for process in self.family() if process not in stopped]:
            for process in running:
                with suppress(psutil.Error):
                    process.suspend()
                    wait_until(lambda: process.status() not in BUSY)  # noqa: B023
            stopped += running
        for process in stopped:
            with suppress(psutil.Error):
                process.kill()
        return self.wait()

    @classmethod
    def end_all(cls) -> None:
        while cls.started:
            cls.started.pop().kill()


def _become(root: Path, argv: list[str], env: dict[str, str], cwd: Path, logs: list[Path]) -> None:
    os.environ.clear()
    os.environ.update(env)
    os.chdir(cwd)
    for descriptor, log in enumerate(logs, 1):
        os.dup2(os.open(log, os.O_WRONLY | os.O_APPEND), descriptor)
    if "WITHOUT_DROPOUT" in env:
        _turn_dropout_off()
    if root != ROOT:
        sys.path.insert(0, str(root))
    if root != ROOT and (root / LIBRARY).is_dir():  # its own copy
        for name in [name for name in sys.modules if name.partition(".")[0] == LIBRARY]:
            del sys.modules[name]
    gc.freeze()  # or each collection would visit, and so copy, all that the server has imported
    sys.argv = argv
    runpy.run_path(str(root / argv[0]), run_name="__main__")


def _turn_dropout_off() -> None:
    """Its masks depend on the micro-batch size, and would hide whatever else does."""
    for name in ("dropout", "dropout1d", "dropout2d", "dropout3d", "alpha_dropout", "feature_alpha_dropout"):
        setattr(F, name, lambda input, *args, **kwargs: input)
    attend, build_rnn = F.scaled_dot_product_attention, torch.nn.RNNBase.__init__

    def attend_to_all(
        query: Any, key: Any, value: Any, attn_mask: Any = None, dropout_p: float = 0, *args: Any, **kwargs: Any
    ) -> Any:
        return attend(query, key, value, attn_mask, 0.0, *args, **kwargs)

    def build_rnn_without(rnn: Any, *args: Any, **kwargs: Any) -> None:
        build_rnn(rnn, *args, **kwargs)
        rnn.dropout = 0.0

    F.scaled_dot_product_attention, torch.nn.RNNBase.__init__ = attend_to_all, build_rnn_without  # type: ignore[assignment, method-assign]


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def wait_until(condition: Callable[[], object], seconds: float = 60, job: Job | None = None) -> None:
    began = time.monotonic()
    while not condition():
        if (waited := time.monotonic() - began) > seconds:
            pytest.fail(f"waited {seconds} s in vain\n" + "".join(log.read_text() for log in (job.logs if job else [])))
        time.sleep(min(0.005 + waited / 50, 0.03))


def script(*argv: object, **options: Any) -> Result:
    return Job(*argv, **options).wait()


def command(*argv: object, **options: Any) -> Result:
    return Job(*argv, processes=None, **options).wait(600)


def start(run: Path, *settings: str, **options: Any) -> Job:
    return Job("train.py", f"run.dir={run}", *settings, **options)


def train(run: Path, *settings: str, **options: Any) -> Result:
    return start(run, *settings, **options).wait()


def launcher(name: str, *flags: str) -> list[str]:
    return ["accelerate", "launch", "--config_file", f"accelerate_configs/{name}.yaml", *flags, "train.py"]


def summary(run: Path) -> dict[str, Any]:
    return json.loads((run / "summary.json").read_text())


def rows(run: Path) -> list[dict[str, Any]]:
    with suppress(FileNotFoundError):
        return [json.loads(line) for line in (run / "metrics.jsonl").read_text().split("\n")[:-1]]
    return []


def curve(run: Path, key: str = "train/loss") -> list[Any]:
    return [row[key] for row in rows(run) if key in row]


def outcome(run: Path) -> tuple[dict[str, bytes], list[dict[str, Any]]]:
    """Returns all that two equal runs have in common, down to the bits: their weights and their log."""
    weights = {file.name: file.read_bytes() for file in run.glob("*.safetensors")}
    assert summary(run)["status"] == "finished" and weights, f"{run} is not finished"
    return weights, [{key: value for key, value in row.items() if not key.startswith(TIMED)} for row in rows(run)]


def assert_close(run: Path, other: Path, tolerance: float = 1e-5) -> None:
    """Asserts that two runs are equal up to rounding. Either may have begun under an earlier release."""
    for ours, theirs in zip(outcome(run)[1], outcome(other)[1], strict=True):
        assert ours.keys() - DERIVED == theirs.keys() - DERIVED, ours.keys() ^ theirs.keys()
        for key in ours.keys() - DERIVED:
            is_close = ours[key] == theirs[key] or ours[key] == pytest.approx(theirs[key], rel=tolerance, abs=tolerance)
            assert is_close, f"{key} at step {ours['step']}: {ours[key]} and {theirs[key]}"
    for file in run.glob("*.safetensors"):
        weights, their_weights = load_file(file), load_file(other / file.name)
        assert weights.keys() == their_weights.keys(), file.name
        assert max((weights[key] - their_weights[key]).abs().max() for key in weights) < tolerance * 10, file.name
