"""How the processes of a job find each other, and pass small messages outside the process group."""

import functools
import itertools
import json
import os
import re
import time
import zlib
from collections.abc import Callable
from datetime import timedelta
from typing import TypeVar

import torch.distributed as dist

from .errors import RunError, UserError
from .processes import from_each_process, is_distributed, is_main_process, world_info_from_env

T = TypeVar("T")
DEFAULT_TIMEOUT = 600.0
_messages = itertools.count()
_store: dist.Store | None = None


@functools.cache
def master_address() -> tuple[str, int]:
    env = os.environ
    # All processes of a job work out the same port, and another job gets another.
    names = ("PMIX_NAMESPACE", "OMPI_MCA_ess_base_jobid", "SLURM_JOB_ID", "SLURM_STEP_ID", "SLURM_RESTART_COUNT")
    job = "/".join(env[name] for name in names if name in env) or str(os.getppid())
    port = int(env.get("MASTER_PORT") or 15000 + zlib.crc32(job.encode()) % 15000)
    if env.get("MASTER_ADDR"):
        return env["MASTER_ADDR"], port
    world_size = world_info_from_env()[2]
    nodes = env.get("SLURM_STEP_NODELIST") or env.get("SLURM_JOB_NODELIST", "")
    local_size = env.get("OMPI_COMM_WORLD_LOCAL_SIZE") or env.get("MPI_LOCALNRANKS")
    if int(local_size or world_size) == world_size and not re.search(r"[,\[]", nodes):
        return "127.0.0.1", port
    if nodes:
        return re.sub(r"\[(\d+)[^]]*]", r"\1", nodes).split(",")[0], port
    if mpirun_host := re.search(r"tcp://([\d.]+)", env.get("OMPI_MCA_orte_hnp_uri", "")):
        return mpirun_host[1], port
    raise UserError("this job spans machines: set MASTER_ADDR to the machine of rank 0, and MASTER_PORT, on all")


def job_store(timeout: float = DEFAULT_TIMEOUT) -> dist.Store:
    """The job's key-value store. The first call waits until every process has come."""
    global _store
    if _store is not None:
        return _store
    _, rank, world_size = world_info_from_env()
    (host, port), wait = master_address(), timedelta(seconds=timeout)
    serves = rank == 0 and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True"
    try:
        server = dist.TCPStore(host, port, is_master=serves, timeout=wait, wait_for_workers=False)
    except dist.DistError as error:
        problem = "cannot listen" if serves else "cannot reach rank 0"
        raise ConnectionError(
            f"rank {rank} {problem} at {host}:{port}. Check that rank 0 started, MASTER_ADDR, MASTER_PORT and the "
            f"firewall. ({str(error).splitlines()[0]})"
        ) from None
    # torchrun keeps its store when it restarts us, with the last attempt's keys in it.
    _store = store = dist.PrefixStore(f"attempt-{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}", server)
    store.set(f"here/{rank}", "")
    if store.add("arrivals", 1) == world_size:
        store.set("everyone", "")
    if not wait_for("everyone", timeout):
        missing = ", ".join(str(other) for other in range(world_size) if not store.check([f"here/{other}"]))
        raise RunError(
            f"rank {missing} of {world_size} did not arrive at {host}:{port} within {timeout:g} s. Check that its "
            "machine started the same command and can reach that address; distributed.timeout sets the wait."
        )
    return store


def has_met() -> bool:
    return _store is not None


def has_failure() -> bool:
    return _store is not None and _store.check(["failure"])


def job_has_failed() -> bool:
    """Like `has_failure`, and rank 0's death counts too. The launcher's does not: the run then saves and stops."""
    try:
        return has_failure()
    except dist.DistError:
        return os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True"


def wait_for(key: str, timeout: float = float("inf")) -> bool:
    """Whether the key came in time. Gives up when another process reports a failure."""
    store, start = job_store(), time.monotonic()
    while not store.check([key]):
        if has_failure():
            raise RunError("another process failed")
        if (waited := time.monotonic() - start) > timeout:
            return False
        time.sleep(min(1, 0.001 + waited / 20))
    return True


def from_main(compute: Callable[[], T]) -> T:
    """Runs `compute` on the main process alone, and gives its JSON result to all, however long it takes."""
    if not is_distributed():
        return compute()
    if _store is None:  # a process group that `init_distributed` did not make
        result = [compute() if is_main_process() else None]
        dist.broadcast_object_list(result)
        return result[0]  # type: ignore[return-value]
    key = f"message/{next(_messages)}"
    if is_main_process():
        _store.set(key, json.dumps(compute()))
    wait_for(key)
    return json.loads(_store.get(key))


def from_all(compute: Callable[[], T]) -> list[T]:
    """Every process's JSON result, in no fixed order and however long each takes."""
    if _store is None:
        return from_each_process(compute())
    key = f"message/{next(_messages)}"
    _store.append(key, json.dumps(compute()) + "\n")  # type: ignore[attr-defined]
    if _store.add(f"{key}/count", 1) == dist.get_world_size():
        _store.set(f"{key}/all", "")
    wait_for(f"{key}/all")
    return [json.loads(line) for line in _store.get(key).splitlines()]


def main_first(compute: Callable[[], T]) -> T:
    """Runs `compute` on the main process and only then on the others, which find its caches full."""
    results: list[T] = []
    from_main(lambda: results.append(compute()))
    return results[0] if results else compute()
