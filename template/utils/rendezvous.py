"""How the processes of a job find each other, and pass small messages outside the process group."""

import itertools
import json
import os
import secrets
import socket
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from datetime import timedelta
from typing import TypeVar

import torch.distributed as dist

from .addresses import master_address
from .errors import RunError, cause_of
from .processes import from_each_process, is_distributed, is_main_process, world_info_from_env
from .stopping import owns_the_process

T = TypeVar("T")
DEFAULT_TIMEOUT = 600.0
QUIET_WAIT = 10.0  # seconds; a longer one says what it is for
timeout = DEFAULT_TIMEOUT
_messages = itertools.count()
_store: dist.Store | None = None


def meet(seconds: float) -> None:
    """Waits until every process has come, and makes the job's store."""
    global timeout
    if _store is not None:
        return
    timeout = seconds
    reminder = threading.Timer(min(QUIET_WAIT, timeout / 2), _say_who_is_missing)
    reminder.daemon = True
    reminder.start()
    try:
        _join(_connect())
    finally:
        reminder.cancel()


def _connect() -> dist.Store:
    rank, (host, port) = world_info_from_env()[1], master_address()
    serves = rank == 0 and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True"
    try:
        return dist.TCPStore(host, port, None, serves, timedelta(seconds=timeout), wait_for_workers=False)
    except dist.DistError as error:
        problem = "cannot listen" if serves else "cannot reach rank 0"
        raise ConnectionError(
            f"rank {rank} {problem} at {host}:{port}. Check that rank 0 started, MASTER_ADDR, MASTER_PORT and the "
            f"firewall. ({cause_of(error)})"
        ) from None


def _join(server: dist.Store) -> None:
    """A launcher keeps its store when it restarts us, and each machine counts its own restarts. So rank 0 names each
    attempt, and tells that name to whoever greets it."""
    global _store
    rank, name = world_info_from_env()[1], secrets.token_hex(8)

    def welcome_the_rest() -> bool:
        missing = _missing()
        for other in missing:
            if server.check([f"hello/{other}"]):
                server.set(f"welcome/{server.get(f'hello/{other}').decode()}", name)
        return not missing

    if rank > 0:
        server.set(f"hello/{rank}", name)
        if not poll(lambda: server.check([f"welcome/{name}"]), timeout):
            raise ConnectionError(f"rank 0 did not arrive within {timeout:g} s. {_advice()}")
        name = server.get(f"welcome/{name}").decode()
    _store = dist.PrefixStore(name, server)
    _store.set(f"life/{rank}", "0" if owns_the_process() else "")  # only a script goes on to `show_life`
    if rank > 0:
        wait_for("everyone")
    elif poll(welcome_the_rest, timeout):
        _store.set("everyone", "")
    else:
        raise RunError(f"{_named(_missing())} did not arrive within {timeout:g} s. {_advice()}")


def _missing() -> list[int]:
    return [rank for rank in range(world_info_from_env()[2]) if not job_store().check([f"life/{rank}"])]


def _named(ranks: list[int]) -> str:
    return f"rank {', '.join(map(str, ranks))} of {world_info_from_env()[2]}"


def _advice() -> str:
    host, port = master_address()
    return (
        f"Every rank must run the same command and reach {host}:{port}; distributed.timeout sets the wait. "
        "To train in this process alone, put RANK=0 LOCAL_RANK=0 WORLD_SIZE=1 before the command."
    )


def _say_who_is_missing() -> None:
    if (rank := world_info_from_env()[1]) == 0 or _store is None:
        missing = _named([0] if _store is None else _missing())
        print(f"rank {rank} on {socket.gethostname()} waits for {missing}. {_advice()}", file=sys.stderr, flush=True)


def job_store() -> dist.Store:
    if _store is None:
        raise ConnectionError("the processes have not met")
    return _store


def lost_contact() -> str:
    return (
        f"rank {world_info_from_env()[1]} lost contact with another process, which died, hangs or cannot be reached. "
        "Check the other machines' logs and the network; distributed.timeout sets the wait."
    )


def show_life() -> None:
    if _store is not None:
        _store.set(f"life/{world_info_from_env()[1]}", str(time.monotonic()))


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


def poll(condition: Callable[[], bool], seconds: float = float("inf")) -> bool:
    """Whether the condition came true in time. Time in which the job is suspended does not count."""
    waited = 0.0
    while not condition():
        if waited > seconds:
            return False
        time.sleep(pause := min(1, 0.001 + waited / 20))
        waited += pause
    return True


def wait_for(key: str) -> None:
    """For as long as it takes, provided that no process fails or stops showing life."""
    store, before = job_store(), set[bytes]()
    while not poll(lambda: store.check([key]) or has_failure(), timeout):
        ranks = [rank for rank in range(world_info_from_env()[2]) if store.check([f"life/{rank}"])]
        now = {b"%d/%s" % (rank, sign) for rank in ranks if (sign := store.get(f"life/{rank}"))}
        if now & before:
            raise RunError(lost_contact())
        before = now
    if not store.check([key]):
        raise RunError("another process failed")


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
    if _store.add(f"{key}/count", 1) == world_info_from_env()[2]:
        _store.set(f"{key}/all", "")
    wait_for(f"{key}/all")
    return [json.loads(line) for line in _store.get(key).splitlines()]


def wait_for_all() -> None:
    """After work that may take one process far longer than the others, for which a collective would not wait."""
    with suppress(dist.DistError):  # the launcher's store is gone, but the run can still save
        from_all(lambda: None)


def main_first(compute: Callable[[], T]) -> T:
    """Runs `compute` on the main process and only then on the others, which find its caches full."""
    results: list[T] = []
    from_main(lambda: results.append(compute()))
    result = results[0] if results else compute()
    wait_for_all()
    return result
