"""Runs a sweep's jobs, here or as a SLURM array."""

import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch

from ..run.display import scores
from ..run.files import read_json
from ..utils import RunError, UserError, say
from ..utils.yaml_files import dump_yaml
from .grid import Job

PROJECT = Path(__file__).parents[2]


def run_here(jobs: list[Job], at_once: int) -> None:
    waiting, running = list(jobs), dict[int, tuple[Job, subprocess.Popen[bytes]]]()

    def stop(*_: object) -> None:
        waiting.clear()
        for _job, process in running.values():
            process.terminate()

    signal.signal(signal.SIGINT, stop)
    signal.signal(signal.SIGTERM, stop)
    ended: list[bool] = []
    while waiting or running:
        for slot in range(at_once):
            if slot in running and running[slot][1].poll() is not None:
                job, process = running.pop(slot)
                ended.append(_report(job, process.returncode, f"{len(ended) + 1}/{len(jobs)}"))
            if slot not in running and waiting:
                job = waiting.pop(0)
                running[slot] = job, _start(job, slot, at_once)
        time.sleep(0.05)
    if unfinished := len(jobs) - sum(ended):
        raise RunError(f"{unfinished} of these {len(jobs)} runs did not finish. The same command continues them.")


def _log(job: Job) -> Path:
    return job.folder.with_name(f"{job.folder.name}.log")


def _start(job: Job, slot: int, at_once: int) -> subprocess.Popen[bytes]:
    env = os.environ | {"SWEEP_PID": str(os.getpid())}  # a run saves and stops if this process is killed
    if gpus := torch.cuda.device_count():
        visible = env.get("CUDA_VISIBLE_DEVICES", ",".join(map(str, range(gpus)))).split(",")
        env["CUDA_VISIBLE_DEVICES"] = visible[slot % gpus]
    if at_once > 1:
        env.setdefault("OMP_NUM_THREADS", str(max(1, torch.get_num_threads() // at_once)))
    with _log(job).open("ab") as log:
        command = [sys.executable, str(PROJECT / "train.py"), *job.arguments]
        return subprocess.Popen(command, env=env, stdin=subprocess.DEVNULL, stdout=log, stderr=log)


def _report(job: Job, exit_status: int, place: str) -> bool:
    summary = read_json(job.folder / "summary.json")
    if exit_status == 0:
        status, detail = summary.get("status", "failed"), scores(summary.get("metrics", {}))
    else:
        last_words = _log(job).read_text(errors="replace").strip().rpartition("\n")[2]
        status, detail = "failed" if exit_status > 0 else "killed", f"{last_words} (see {_log(job)})"
    say(f"{place:>7} {status:<8}  {job.folder.name}  {detail}")
    return status == "finished"


def submit_array(jobs: list[Job], at_once: int | None) -> None:
    configs = Path(tempfile.mkdtemp(prefix=".array-", dir=jobs[0].folder.parent)).resolve()
    for index, job in enumerate(jobs):
        (configs / f"{index}.yaml").write_text(dump_yaml(job.config.model_dump(mode="json")), encoding="utf-8")
    array = f"--array=0-{len(jobs) - 1}" + (f"%{at_once}" if at_once else "")
    try:
        env = os.environ | {"SWEEP_CONFIGS": str(configs)}
        subprocess.run(["sbatch", array, str(PROJECT / "slurm" / "train.sbatch")], env=env, check=True)
    except (OSError, subprocess.CalledProcessError) as error:
        raise UserError(f"--slurm: cannot submit the array: {error}") from None
