"""A SLURM of one node with its own key and ports, and two hosts in network namespaces."""

import os
import socket
import subprocess
import tempfile
from contextlib import ExitStack, contextmanager
from pathlib import Path

from tests.launching import BIN, free_port, wait_until


def sh(line, **options):
    return subprocess.run(line.split(), check=True, capture_output=True, text=True, **options).stdout.strip()


@contextmanager
def slurm():
    """Yields the environment for SLURM's commands."""
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        folder.chmod(0o755)
        (folder / "key").write_bytes(os.urandom(128))
        (folder / "key").chmod(0o600)
        host = socket.gethostname().partition(".")[0]
        (folder / "slurm.conf").write_text(f"""
ClusterName=test
SlurmctldHost={host}(127.0.0.1)
SlurmctldPort={free_port()}
SlurmdPort={free_port()}
AuthInfo=socket={folder}/munge
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
JobAcctGatherType=jobacct_gather/none
MpiDefault=none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SlurmdParameters=config_overrides
SchedulerParameters=sched_interval=1,batch_sched_delay=0
ReturnToService=2
NodeName={host} NodeAddr=127.0.0.1 CPUs=2
PartitionName=all Nodes=ALL Default=YES
""")
        env = {"SLURM_CONF": str(folder / "slurm.conf"), "PATH": f"{BIN}:{os.environ['PATH']}:/usr/sbin"}
        log = stack.enter_context((folder / "log").open("w"))
        munged = f"munged -F -f --key-file={folder}/key --socket={folder}/munge --pid-file={folder}/munge.pid"
        for line in (f"{munged} --seed-file={folder}/seed", "slurmctld -D", "slurmd -D"):
            daemon = subprocess.Popen(line.split(), env=os.environ | env, stdout=log, stderr=log)
            stack.callback(daemon.wait)
            stack.callback(daemon.terminate)
            wait_until((folder / "munge").exists)
        wait_until(lambda: sh("sinfo -h -o %t", env=os.environ | env) == "idle")
        try:
            yield env
        finally:
            sh("scancel --partition=all", env=os.environ | env)
            wait_until(lambda: not sh("squeue -h", env=os.environ | env))


@contextmanager
def two_hosts():
    """Yields the namespaces' names. Each has the interface `wire`, at 10.77.0.1 and 10.77.0.2, and no other route."""
    names = [f"host{number}-{os.getpid()}" for number in (1, 2)]
    with ExitStack() as stack:
        for name in names:
            sh(f"ip netns add {name}")
            stack.callback(sh, f"ip netns delete {name}")
        sh(f"ip link add wire netns {names[0]} type veth peer name wire netns {names[1]}")
        for number, name in enumerate(names, 1):
            for line in (f"address add 10.77.0.{number}/24 dev wire", "link set wire up", "link set lo up"):
                sh(f"ip -n {name} {line}")
        yield names
