"""Runs a sweep's jobs, here or as a SLURM array."""

import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch

from ..run.display import scores
from ..run.files import read_json
from ..utils import RunError, UserError, say
from ..utils.stopping import stop_signals
from ..utils.yaml_files import dump_yaml
from .grid import Job

PROJECT = Path(__file__).parents[2]


def run_here(jobs: list[Job], at_once: int, processes: int = 1) -> None:
    waiting, running = list(jobs), dict[int, tuple[Job, list[subprocess.Popen[bytes]]]]()

    def stop(*_: object) -> None:
        waiting.clear()
        for _job, ranks in running.values():
            for rank in ranks:
                rank.terminate()

    for each in stop_signals():
        signal.signal(each, stop)
    ended: list[bool] = []
    while waiting or running:
        for slot in range(at_once):
            if slot in running and None not in (statuses := [rank.poll() for rank in running[slot][1]]):
                status = next(filter(None, statuses), 0)
                ended.append(_report(running.pop(slot)[0], status, f"{len(ended) + 1}/{len(jobs)}"))
            if slot not in running and waiting:
                job = waiting.pop(0)
                running[slot] = job, _start(job, _environments(slot, at_once, processes))
        time.sleep(0.05)
    if unfinished := len(jobs) - sum(ended):
        raise RunError(f"{unfinished} of these {len(jobs)} runs did not finish. The same command continues them.")


def _log(job: Job) -> Path:
    return job.folder.with_name(f"{job.folder.name}.log")


def _environments(slot: int, at_once: int, processes: int) -> list[dict[str, str]]:
    """One for each process of a run."""
    env = os.environ | {"SWEEP_PID": str(os.getpid())}  # a run saves and stops if this process is killed
    if gpus := torch.cuda.device_count():
        visible = env.get("CUDA_VISIBLE_DEVICES", ",".join(map(str, range(gpus)))).split(",")
        own = [visible[(slot * processes + rank) % gpus] for rank in range(min(processes, gpus))]
        env["CUDA_VISIBLE_DEVICES"] = ",".join(own)
    if at_once * processes > 1:
        env.setdefault("OMP_NUM_THREADS", str(max(1, torch.get_num_threads() // (at_once * processes))))
    if processes > 1:
        with socket.create_server(("127.0.0.1", 0)) as free:
            env |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free.getsockname()[1])}
    env["WORLD_SIZE"] = str(processes)
    return [env | {"RANK": str(rank), "LOCAL_RANK": str(rank)} for rank in range(processes)]


def _start(job: Job, environments: list[dict[str, str]]) -> list[subprocess.Popen[bytes]]:
    command = [sys.executable, str(PROJECT / "train.py"), *job.arguments]
    with _log(job).open("ab") as log:
        return [
            subprocess.Popen(command, env=env, stdin=subprocess.DEVNULL, stdout=log, stderr=log) for env in environments
        ]


def _report(job: Job, exit_status: int, place: str) -> bool:
    summary = read_json(job.folder / "summary.json")
    if exit_status == 0:
        status, detail = summary.get("status", "failed"), scores(summary.get("metrics", {}))
    else:
        last_words = _log(job).read_text(errors="replace").strip().rpartition("\n")[2]
        status, detail = "failed" if exit_status > 0 else "killed", f"{last_words} (see {_log(job)})"
    say(f"{place:>7} {status:<8}  {job.folder.name}  {detail}")
    return status == "finished"


def submit_array(jobs: list[Job], at_once: int | None, processes: int = 1) -> None:
    configs = Path(tempfile.mkdtemp(prefix=".array-", dir=jobs[0].folder.parent)).resolve()
    for index, job in enumerate(jobs):
        (configs / f"{index}.yaml").write_text(dump_yaml(job.config.model_dump(mode="json")), encoding="utf-8")
    flags = [f"--array=0-{len(jobs) - 1}" + (f"%{at_once}" if at_once else "")]
    flags += [f"--ntasks={processes}"] if processes > 1 else []
    try:
        env = os.environ | {"SWEEP_CONFIGS": str(configs)}
        subprocess.run(["sbatch", *flags, str(PROJECT / "slurm" / "train.sbatch")], env=env, check=True)
    except (OSError, subprocess.CalledProcessError) as error:
        raise UserError(f"--slurm: cannot submit the array: {error}") from None
