"""How the ranks of a job find each other, and wait for each other for as long as their heartbeats last.

One rank may prepare data or write a checkpoint for hours, and a collective would time out. So these waits go through
a key-value store. Rank 0 serves it, and not the launcher, so that a run can still save after its launcher has died.
"""

import atexit
import itertools
import json
import os
import re
import secrets
import select
import socket
import sys
import threading
import time
import zlib
from collections.abc import Callable
from contextlib import suppress
from datetime import timedelta
from typing import ClassVar, TypeVar

import torch.distributed as dist

from ..errors import RunError, UserError, cause_of
from ..ranks import is_distributed, is_main_process, world_info_from_env
from .group import all_gather_object

T = TypeVar("T")
DEFAULT_TIMEOUT = 600.0  # seconds, as are the next three
QUIET_WAIT = 10.0  # a longer one says who is missing
HEARTBEAT_INTERVAL = 0.5
FAREWELL = 5.0  # the most that is spent on telling the others of an end


class Unreachable(RunError):
    """Rank 0 cannot be reached, so there is no store through which to tell the others."""


class Lifelines:
    """An idle connection from each rank to rank 0. The system closes it when a process dies, which shows at once.

    A heartbeat cannot show that quickly, as a long call into a library may hold it up.
    """

    def __init__(self, store: dist.Store, rank: int, world_size: int) -> None:
        self._others: list[socket.socket] = []
        if rank == 0:
            has_both = socket.has_dualstack_ipv6()
            family = socket.AF_INET6 if has_both else socket.AF_INET
            self._socket = socket.create_server(("", 0), family=family, backlog=world_size, dualstack_ipv6=has_both)
            self._socket.setblocking(False)
            store.set("lifeline", str(self._socket.getsockname()[1]))
        else:
            self._socket = socket.create_connection((master_address()[0], int(store.get("lifeline"))))
        self._expected = world_size - 1 if rank == 0 else 0

    def is_cut(self) -> bool:
        with suppress(BlockingIOError):
            while len(self._others) < self._expected:
                self._others.append(self._socket.accept()[0])
        poller = select.poll()  # a new one, as two threads may ask at once
        for connection in self._others:
            poller.register(connection, select.POLLIN)
        return bool(poller.poll(0))


class Job:
    """This rank's connection to the others. A process has at most one, as it has one default process group."""

    current: ClassVar["Job | None"] = None

    def __init__(self, store: dist.Store, timeout: float) -> None:
        self.store, self.timeout = store, timeout
        _, self.rank, self.world_size = world_info_from_env()
        self.stage = 0  # counts the passes and evaluations that this rank has begun
        self._messages = itertools.count()
        self._has_left = threading.Event()
        self._lifelines = Lifelines(store, self.rank, self.world_size)
        self._beat()
        self._heart = threading.Thread(target=self._keep_beating, daemon=True)
        self._heart.start()
        atexit.register(self.leave)

    def next_key(self) -> str:
        """Returns a new key, which is the same on all ranks if all ask in the same order."""
        return f"message/{next(self._messages)}"

    def wait_for(self, key: str, meanwhile: Callable[[], None] = lambda: None) -> bytes:
        """Returns the key's value however long that takes, unless a rank fails or its heartbeat stops."""

        def has_news() -> bool:
            meanwhile()
            return self.store.check([key]) or self.has_failure() or self._lifelines.is_cut()

        earlier_beats: set[tuple[int, bytes]] = set()
        while not poll(has_news, self.timeout):
            arrived = set(range(self.world_size)) - set(self.missing_ranks())
            beats = {(rank, self.store.get(f"heartbeat/{rank}")) for rank in arrived}
            if beats & earlier_beats:
                raise RunError(lost_contact())
            earlier_beats = beats
        if not poll(lambda: self.store.check([key]), FAREWELL / 2):  # a shard that is being written may still come
            raise RunError("another process failed" if self.has_failure() else lost_contact())
        return self.store.get(key)

    def is_next_rank_ahead(self) -> bool:
        return int(self.store.get(f"heartbeat/{(self.rank + 1) % self.world_size}").split()[0]) > self.stage

    def has_failure(self) -> bool:
        return self.store.check(["failure"])

    def missing_ranks(self) -> list[int]:
        return [rank for rank in range(self.world_size) if not self.store.check([f"heartbeat/{rank}"])]

    def sign(self, list_name: str, wait: bool) -> None:
        """Adds this rank to a list and, with `wait`, gives the others a few seconds to do so too."""

        def sign() -> None:
            self.store.add(list_name, 1)
            if wait:
                poll(lambda: self.store.add(list_name, 0) >= self.world_size)

        attempt(sign, FAREWELL)

    def leave(self) -> None:
        """Ends the heartbeat. Rank 0 goes last, as the store ends with it."""
        if not self._has_left.is_set():
            self._has_left.set()
            self._heart.join(FAREWELL)
            self.sign("left", wait=self.rank == 0)

    def _beat(self) -> None:
        self.store.set(f"heartbeat/{self.rank}", f"{self.stage} {time.monotonic()}")

    def _keep_beating(self) -> None:
        with suppress(dist.DistError):
            while not self._has_left.wait(HEARTBEAT_INTERVAL):
                self._beat()


def rendezvous(timeout: float) -> Job:
    """Waits until every rank has started, and returns the connection to them. Collective."""
    if Job.current:
        return Job.current
    reminder = threading.Timer(min(QUIET_WAIT, timeout / 2), _say_who_is_missing)
    reminder.daemon = True
    reminder.start()
    try:
        return _host(timeout) if world_info_from_env()[1] == 0 else _join(timeout)
    finally:
        reminder.cancel()


def _host(timeout: float) -> Job:
    """Serves the job's store, and tells its port to each rank that says hello in the store at the master address."""
    launcher_serves = os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"
    lobby = _open_store(master_address()[1], timeout, serve=not launcher_serves)
    store = _open_store(0, timeout, serve=True) if launcher_serves else lobby
    Job.current = job = Job(store, timeout)

    def welcome_the_rest() -> bool:
        missing = job.missing_ranks()
        for rank in missing:
            if lobby.check([f"hello/{rank}"]):
                lobby.set(f"welcome/{lobby.get(f'hello/{rank}').decode()}", str(store.port))
        return not missing

    if not poll(welcome_the_rest, timeout):
        raise RunError(f"{_name_ranks(job.missing_ranks())} did not arrive within {timeout:g} s. {_advice()}")
    store.set("everyone", "")
    return job


def _join(timeout: float) -> Job:
    lobby = _open_store(master_address()[1], timeout, serve=False)
    token = secrets.token_hex(8)  # a launcher that restarts us keeps its store, with the answers to earlier attempts
    lobby.set(f"hello/{world_info_from_env()[1]}", token)
    if not poll(lambda: lobby.check([f"welcome/{token}"]), timeout):
        raise Unreachable(f"rank 0 did not arrive within {timeout:g} s. {_advice()}")
    Job.current = job = Job(_open_store(int(lobby.get(f"welcome/{token}")), timeout, serve=False), timeout)
    job.wait_for("everyone")
    return job


def _open_store(port: int, timeout: float, serve: bool) -> dist.TCPStore:
    host = master_address()[0]
    try:
        return dist.TCPStore(host, port, None, serve, timedelta(seconds=timeout), wait_for_workers=False)
    except dist.DistError as error:
        problem = "cannot listen" if serve else "cannot reach rank 0"
        raise Unreachable(
            f"rank {world_info_from_env()[1]} {problem} at {host}:{port}. Check that rank 0 started, MASTER_ADDR, "
            f"MASTER_PORT and the firewall. ({cause_of(error)})"
        ) from None


def master_address() -> tuple[str, int]:
    """Returns where rank 0 listens, under any launcher. All ranks work out the same port, and another job another."""
    env = os.environ
    names = ("PMIX_NAMESPACE", "OMPI_MCA_ess_base_jobid", "SLURM_JOB_ID", "SLURM_STEP_ID", "SLURM_RESTART_COUNT")
    job_name = "/".join(env[name] for name in names if name in env) or str(os.getppid())
    port = int(env.get("MASTER_PORT") or 15000 + zlib.crc32(job_name.encode()) % 15000)
    if env.get("MASTER_ADDR"):
        return env["MASTER_ADDR"], port
    world_size = world_info_from_env()[2]
    nodes = env.get("SLURM_STEP_NODELIST") or env.get("SLURM_JOB_NODELIST", "")
    local_size = env.get("OMPI_COMM_WORLD_LOCAL_SIZE") or env.get("MPI_LOCALNRANKS")
    if int(local_size or world_size) == world_size and not re.search(r"[,\[]", nodes):
        return "127.0.0.1", port
    if nodes:  # the first of gpu[03-05],other is gpu03
        return re.sub(r"\[(\d+)[^]]*]", r"\1", nodes).split(",")[0], port
    if mpirun_host := re.search(r"tcp://([\d.]+)", env.get("OMPI_MCA_orte_hnp_uri", "")):
        return mpirun_host[1], port
    raise UserError("this job spans machines: set MASTER_ADDR to the machine of rank 0, and MASTER_PORT, on all")


def barrier() -> None:
    """Waits for all ranks, after work that may take one far longer than the others. Collective."""
    run_on_each(lambda: None)


def run_on_main(compute: Callable[[], T]) -> T:
    """Runs `compute` on rank 0 alone, and broadcasts its result, which must be JSON. Collective."""
    if not is_distributed():
        return compute()
    if not (job := Job.current):  # a process group that `init_distributed` did not make
        result = [compute() if is_main_process() else None]
        dist.broadcast_object_list(result)
        return result[0]  # type: ignore[return-value]
    key = job.next_key()
    if is_main_process():
        job.store.set(key, json.dumps(compute()))
    return json.loads(job.wait_for(key))


def run_on_each(compute: Callable[[], T], meanwhile: Callable[[str], None] = lambda key: None) -> list[T]:
    """Runs `compute` on every rank, and returns all results, which must be JSON, in no fixed order. Collective."""
    if not (job := Job.current):
        return all_gather_object(compute())
    key = job.next_key()
    job.store.append(key, json.dumps(compute()) + "\n")  # type: ignore[attr-defined]
    if job.store.add(f"{key}/count", 1) == job.world_size:
        job.store.set(f"{key}/complete", "")
    job.wait_for(f"{key}/complete", lambda: meanwhile(f"{key}/complete"))
    return [json.loads(line) for line in job.store.get(key).splitlines()]


def collect_on_main(compute: Callable[[], T], key: str) -> list[T]:
    """Runs `compute` on every rank. Only rank 0 waits, and gets the results by rank, or raises another's error too.

    A thread may call it, with a key from `Job.next_key`. Without a key, this rank is the only one.
    """
    if not (key and (job := Job.current)):
        return [compute()]
    try:
        own = compute()
    except Exception as error:
        job.store.set(f"{key}/{job.rank}", json.dumps({"error": str(error)}))
        raise
    job.store.set(f"{key}/{job.rank}", json.dumps({"result": own}))
    reports = [json.loads(job.wait_for(f"{key}/{rank}")) for rank in range(job.world_size) if job.rank == 0]
    if errors := [report["error"] for report in reports if "error" in report]:
        raise RunError(errors[0])
    return [report["result"] for report in reports]


def main_process_first(compute: Callable[[], T]) -> T:
    """Runs `compute` on rank 0 and only then on the others, which find its caches full. Collective."""
    results: list[T] = []
    run_on_main(lambda: results.append(compute()))
    result = results[0] if results else compute()
    barrier()
    return result


def poll(condition: Callable[[], bool], seconds: float = float("inf")) -> bool:
    """Tells whether the condition came true in time. Time in which the job is suspended does not count."""
    waited = 0.0
    while not condition():
        if waited > seconds:
            return False
        pause = min(1, 0.001 + waited / 20)
        time.sleep(pause)
        waited += pause
    return True


def attempt(work: Callable[[], object], seconds: float) -> bool:
    """Tells whether the work ended in time, with an error or without. The store has no timeout for a cut link."""

    def quietly() -> None:
        with suppress(Exception):
            work()

    thread = threading.Thread(target=quietly, daemon=True)
    try:
        thread.start()
    except RuntimeError:  # at exit, Python 3.12 starts no more threads
        return False
    thread.join(seconds)
    return not thread.is_alive()


def lost_contact() -> str:
    return (
        f"rank {world_info_from_env()[1]} lost contact with another process, which died, hangs or cannot be reached. "
        "Check the other machines' logs and the network; distributed.timeout sets the wait."
    )


def _name_ranks(ranks: list[int]) -> str:
    return f"rank {', '.join(map(str, ranks))} of {world_info_from_env()[2]}"


def _advice() -> str:
    host, port = master_address()
    return (
        f"Every rank must run the same command and reach {host}:{port}; distributed.timeout sets the wait. "
        "To train in this process alone, put RANK=0 LOCAL_RANK=0 WORLD_SIZE=1 before the command."
    )


def _say_who_is_missing() -> None:
    rank, job = world_info_from_env()[1], Job.current
    if rank == 0 or not job:
        missing = _name_ranks(job.missing_ranks() if job else [0])
        print(f"rank {rank} on {socket.gethostname()} waits for {missing}. {_advice()}", file=sys.stderr, flush=True)
