"""The real SLURM, the real mpirun, and a real link between two hosts."""

import json
import os
import pty
import re
import select
import subprocess
import time

import pytest

from tests.launching import ROOT, TOY, Job, assert_close, command, launcher, outcome, rows, summary, train, wait_until
from tests.support import services

pytestmark = pytest.mark.cluster


@pytest.fixture(autouse=True)
def ordinary_exit(monkeypatch):
    monkeypatch.setenv("ORDINARY_EXIT", "1")  # see support/quick_start/sitecustomize.py


@pytest.fixture(scope="module")
def slurm():
    with services.slurm() as env:
        yield env


@pytest.fixture
def cluster(slurm, tmp_path):
    """Runs a command in a working folder of its own, and returns what it prints."""
    for name in ("train.py", "sweep.py", "tests", "slurm"):
        (tmp_path / name).symlink_to(ROOT / name)
    return lambda *words: command(*words, env=slurm, cwd=tmp_path).ok().out.strip()


def submit(cluster, *words):
    return cluster("sbatch", "--parsable", *words)


def field(cluster, job, name):
    return re.search(rf"\b{name}=(\S+)", cluster("scontrol", "show", "job", job))[1]


def end_of(cluster, job):
    wait_until(lambda: not cluster("squeue", "-h"), 240)
    return field(cluster, job, "JobState"), int(field(cluster, job, "Restarts"))


def on_both(hosts, run, settings, **env):
    flags, env = ["--main_process_ip=10.77.0.1", "--machine_rank"], env | {"GLOO_SOCKET_IFNAME": "wire"}
    commands = [["ip", "netns", "exec", host, *launcher("multi_node", *flags, rank)] for rank, host in enumerate(hosts)]
    return [Job(*words, *settings, f"run.dir={run}", processes=None, env=env) for words in commands]


def test_a_job_that_is_warned_of_its_time_limit_requeues_itself_and_ends_exactly(cluster, tmp_path):
    project = 'it\'s "a b" $HOME *'
    settings = [TOY, "model.dropout=0.2", "train.steps=1000", "eval.every=500", f"wandb.project={project}"]
    hold = tmp_path / "hold"  # SLURM looks at time limits only every 30 s, so the steps are slow until it has
    hold.touch()
    job = submit(cluster, "--ntasks=2", f"--export=ALL,SLOW_WHILE={hold}", "slurm/train.sbatch", *settings)
    wait_until(lambda: list(tmp_path.glob("runs/2*/metrics.jsonl")), 120)
    (run,) = tmp_path.glob("runs/2*")
    cluster("scontrol", "update", f"jobid={job}", "TimeLimit=2")  # within the script's warning time
    wait_until(lambda: field(cluster, job, "JobState") == "PENDING", 120)
    assert summary(run)["status"] == "stopped"
    hold.unlink()
    # SLURM refuses a job that starts in the second in which it was requeued.
    cluster("scontrol", "update", f"jobid={job}", "StartTime=now+3", "TimeLimit=60")
    assert end_of(cluster, job) == ("COMPLETED", 1) and summary(run)["world_size"] == 2
    train(tmp_path / "unbroken", *settings, processes=2).ok()
    assert outcome(run) == outcome(tmp_path / "unbroken")
    assert json.loads((run / "launches.jsonl").read_text().splitlines()[1])["command"][-1] == settings[-1]


def test_a_failed_or_cancelled_job_is_not_requeued(cluster, run):
    assert end_of(cluster, submit(cluster, "slurm/train.sbatch", TOY, "task.nan_from=0")) == ("FAILED", 0)
    job = submit(cluster, "slurm/train.sbatch", TOY, "train.steps=99999", f"run.dir={run}")
    wait_until(lambda: rows(run), 120)
    cluster("scancel", job)
    assert end_of(cluster, job) == ("CANCELLED", 0)


def test_a_sweep_runs_as_an_array(cluster, run):
    sweep = ["python", "sweep.py", "--slurm", TOY, f"run.dir={run}", "optim.lr=1e-3,1e-2", "seed=0,1"]
    cluster(*sweep)
    wait_until(lambda: not cluster("squeue", "-h"), 240)
    assert [summary(folder)["status"] for folder in run.glob("optim*")] == ["finished"] * 4
    assert "Submitted" not in cluster(*sweep)


@pytest.mark.parametrize(
    "words",
    [
        "mpirun --allow-run-as-root --oversubscribe -n 2 python train.py",
        "torchrun --standalone --nproc-per-node 2 train.py",
    ],
)
def test_other_launchers_match_one_process(words, run, tmp_path):
    command(*words.split(), TOY, f"run.dir={run}").ok()
    train(tmp_path / "one", TOY).ok()
    assert summary(run)["world_size"] == 2
    assert_close(run, tmp_path / "one")


def test_two_hosts_match_one_process_and_survive_a_cut_link(run, tmp_path):
    settings = [TOY, "task.step_seconds=0.1", "distributed.timeout=10"]

    with services.two_hosts() as hosts:
        jobs = on_both(hosts, run, settings)
        jobs[0].reach(run, 12)
        services.sh(f"ip -n {hosts[1]} link set wire down")
        for job in jobs:
            result = job.wait(120)
            assert result.statuses != [0] and "lost contact with another process" in result.err
        assert summary(run)["status"] == "failed"
        services.sh(f"ip -n {hosts[1]} link set wire up")
        for job in on_both(hosts, run, settings):
            job.wait().ok()
    train(tmp_path / "one", *settings).ok()
    train(tmp_path / "unbroken", *settings, processes=2).ok()
    assert_close(run, tmp_path / "one")
    assert outcome(run) == outcome(tmp_path / "unbroken")


@pytest.mark.parametrize(("typed", "processes"), [("python", 1), ("srun --overlap -n2 python", 2)])
def test_an_interactive_shell_trains_at_once(typed, processes, slurm, run):
    ours, theirs = pty.openpty()
    words = ["srun", "-n2", "--pty", "bash", "--norc"]
    shell = subprocess.Popen(words, env=os.environ | slurm, preexec_fn=lambda: os.login_tty(theirs))
    try:
        os.write(ours, f"{typed} train.py {TOY} run.dir={run}; exit\n".encode())
        deadline = time.monotonic() + 90
        while shell.poll() is None and time.monotonic() < deadline:
            if select.select([ours], [], [], 0.2)[0]:
                print(os.read(ours, 9999).decode(errors="replace"), end="")
    finally:
        shell.terminate()
    assert (summary(run)["status"], summary(run)["world_size"]) == ("finished", processes)


def test_a_second_machine_that_is_slow_to_prepare_its_data_joins_the_run(run):
    settings = [TOY, "task._target_=tests.support.awkward.SlowOnOne", "distributed.timeout=10"]
    with services.two_hosts() as hosts:
        for job in on_both(hosts, run, settings, SLOW_IN="dataset", SLOW_RANK="1", SLOW_FOR="25"):
            result = job.wait().ok()
    assert "pausing in dataset" in result.out and summary(run)["status"] == "finished"


@pytest.mark.parametrize(("number", "parallelism"), [(0, "DDP"), (1, "FSDP")])
def test_the_manuals_commands_for_two_machines_work(number, parallelism, run, tmp_path):
    typed = re.findall(r"accelerate launch .*--num_machines 2.*\n.*", (ROOT / "docs" / "cluster.md").read_text())[
        number
    ]
    typed = typed.replace("16", "2").replace("FIRST_MACHINE", "10.77.0.1").replace("runs/big", f"{run} {TOY}")
    with services.two_hosts() as hosts:
        commands = [typed.replace("--machine_rank 0", f"--machine_rank {rank}") for rank in (0, 1)]
        jobs = [
            Job("ip", "netns", "exec", host, "bash", "-c", line, processes=None, env={"GLOO_SOCKET_IFNAME": "wire"})
            for host, line in zip(hosts, commands, strict=True)
        ]
        assert f"processes   2 {parallelism}" in [job.wait().ok() for job in jobs][0].out
    train(tmp_path / "one", TOY).ok()
    assert_close(run, tmp_path / "one")
