"""The first launch on another machine. GPUs and their errors are pretended."""

import os
import shutil
import sys

import pytest
import torch

from ..launching import ROOT, TOY, assert_close, command, free_port, script, start, summary, train, wait_until
from .test_folders import task
from accelerate_template import world_info_from_env
from accelerate_template.distributed.shutdown import diagnose

ANY_DEVICE = {"ACCELERATE_USE_CPU": "false", "CUDA_VISIBLE_DEVICES": None}
PRETEND = """
import os, runpy, types, torch
if os.environ.get("RANK", "0") in {ranks!r}:
    torch.cuda.is_available, torch.cuda.device_count = lambda: True, lambda: 1
    torch.cuda.is_bf16_supported = lambda **_: True
    torch.cuda.get_arch_list, torch.cuda.get_device_capability = lambda: ["sm_75", "sm_120"], lambda _: {card}
    torch.cuda.get_device_properties = lambda index: types.SimpleNamespace(uuid=index)
runpy.run_path("train.py", run_name="__main__")
"""


def program(folder, name, text):
    (folder / name).write_text(text)
    (folder / name).chmod(0o755)
    return folder / name


def test_a_gpu_that_torch_cannot_use_is_refused_unless_the_cpu_is_asked_for(run, tmp_path):
    if torch.cuda.device_count():
        pytest.skip("torch can use this machine's GPU")
    program(tmp_path, "nvidia-smi", "#!/bin/sh\necho 'GPU 0: Tesla V100 (UUID: GPU-1)'")
    env = ANY_DEVICE | {"PATH": f"{tmp_path}:{os.environ['PATH']}"}
    train(run, TOY, env=env, processes=2).refused("make torch BUILD=cu126", "ACCELERATE_USE_CPU=true")
    assert not run.exists()
    for asked in ({"ACCELERATE_USE_CPU": "true"}, {"CUDA_VISIBLE_DEVICES": ""}):
        train(run, TOY, env=env | asked).ok()


@pytest.mark.parametrize(
    ("ranks", "card", "words"),
    [
        ("01", (7, 0), ["capability is 7.0", "BUILD=cu126"]),
        ("01", (9, 0), ["2 processes", "share a GPU", "--num_processes 1"]),
        ("0", (9, 0), ["rank 0", "a GPU in bf16", "rank 1", "the CPU"]),
    ],
)
def test_devices_that_cannot_work_are_refused_before_the_group_is_made(ranks, card, words, tmp_path):
    pretended = program(tmp_path, "pretended.py", PRETEND.format(ranks=ranks, card=card))
    script(pretended, TOY, f"run.dir={tmp_path / 'run'}", processes=2, env=ANY_DEVICE).refused(*words)


def test_an_nccl_error_keeps_its_cause():
    text = "NCCL error in: NCCLUtils.cpp:77, unhandled system error\nLast error:\nno space in /dev/shm"
    failure = diagnose(torch.distributed.DistBackendError(f"{text}\nException raised from x\nframe #0: c10"))
    assert "no space in /dev/shm" in failure.cause and "frame" not in failure.cause and "network" not in failure.cause


def test_batches_of_any_shape_reach_the_device(run, tmp_path):
    script("tests/system/pretend_gpu.py", "train.py", TOY, task("OddBatches"), f"run.dir={run}").ok()
    train(tmp_path / "cpu", TOY, task("OddBatches")).ok()
    assert_close(run, tmp_path / "cpu", 1e-3)


def test_the_shell_of_srun_pty_is_one_process(monkeypatch):
    for name, value in {"LOCALID": 0, "PROCID": 0, "STEP_NUM_TASKS": 4, "STEP_ID": 0, "PTY_PORT": 1}.items():
        monkeypatch.setenv(f"SLURM_{name}", str(value))
    assert world_info_from_env() == (0, 0, 1)
    monkeypatch.setenv("SLURM_TASK_PID", str(os.getpid()))  # srun started this very process
    assert world_info_from_env() == (0, 0, 4)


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


@pytest.fixture
def make(tmp_path):
    """Runs make with a Python that begins with some code, and whose pip notes its arguments and fails."""
    for name in ("Makefile", "pyproject.toml", "constraints.txt"):
        shutil.copy(ROOT / name, tmp_path)
    pip = program(tmp_path, "pip", f'#!/bin/sh\necho "$@" >> {tmp_path}/asked; exit 1')

    def run(code, *words):
        python = f"""#!{sys.executable}
import os, platform, shutil, sys
{code}
exec(sys.argv[2]) if sys.argv[1] == "-c" else (os.makedirs(".venv/bin"), shutil.copy("{pip}", ".venv/bin"))
"""
        return command("make", f"PYTHON={program(tmp_path, 'python', python)}", *words, cwd=tmp_path)

    return run


@pytest.mark.parametrize(
    ("code", "words"),
    [
        ("sys.version_info = (3, 15, 0)", "PYTHON=python3"),
        ("platform.mac_ver, platform.machine = lambda: ['15.1'], lambda: 'x86_64'", "Apple silicon"),
        ("platform.mac_ver, platform.machine = lambda: ['13.6'], lambda: 'arm64'", "macOS 14"),
        ("platform.libc_ver = lambda: ('glibc', '2.17')", "glibc 2.28"),
    ],
)
def test_make_names_a_platform_that_has_no_torch_before_pip_runs(code, words, make, tmp_path):
    assert words in make(code, "demo").err and not (tmp_path / ".venv").exists()


def test_make_asks_for_another_build_and_leaves_no_half_made_venv(make, tmp_path):
    assert make("", "torch", "BUILD=cu126").statuses == [2] and not (tmp_path / ".venv").exists()
    assert "+cu126 --index-url" in (tmp_path / "asked").read_text()
    (tmp_path / ".venv").mkdir()  # the user's own
    assert make("", "demo").statuses == [2] and (tmp_path / ".venv").exists()
