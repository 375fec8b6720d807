"""Ends a script that fails: one message from one process, a status that tells the kind, and no process left behind."""

import errno
import gc
import json
import os
import re
import sys
import threading
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NoReturn

import torch
import torch.distributed as dist

from ..utils import RunError, UserError, rendezvous, world_info_from_env

PATIENCE = 5.0  # seconds to spend on telling the other processes
LOST_PEER = re.compile(r"gloo/transport|Connection (closed|reset)|NCCL|Timed out waiting")
clean_ups: list[Callable[[str], Any]] = []  # each gets the cause
_failing = threading.Lock()


def run_script(main: Callable[[], None]) -> None:
    gc.set_threshold(50_000)  # the default of 700 slows the imports that are still to come
    finished = threading.Event()
    watchdog = threading.Thread(target=_watch, args=[finished], daemon=True)
    if world_info_from_env()[2] > 1:
        watchdog.start()
    try:
        main()
    except KeyboardInterrupt:
        os._exit(130)
    except Exception as error:
        _fail(*explain(error), can_meet=not isinstance(error, ConnectionError))
    finished.set()
    if rendezvous.has_met():
        watchdog.join(PATIENCE)
        _meet("left", wait=dist.get_rank() == 0)  # the store may live in rank 0
        dist.destroy_process_group()


def explain(error: Exception) -> tuple[int, str]:
    """The exit status and the message."""
    _, rank, world_size = world_info_from_env()
    first_line = str(error).partition("\n")[0]
    if isinstance(error, UserError | RunError | ConnectionError):
        return 2 if isinstance(error, UserError) else 1, f"error: {error}"
    if isinstance(error, torch.OutOfMemoryError) or re.search("can't allocate memory|out of memory", first_line):
        return (
            1,
            f"error: out of memory. Lower train.micro_batch_size, which leaves the result as it is. ({first_line})",
        )
    if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
        return 1, f"error: {error}. Make room, and run the same command to continue."
    if world_size > 1 and (isinstance(error, dist.DistError) or LOST_PEER.search(first_line)):
        return 1, (
            f"error: rank {rank} lost contact with another process, which died, hangs or cannot be reached. Check "
            f"the other machines' logs and the network; distributed.timeout sets the wait. ({first_line[:200]})"
        )
    where = f" on rank {rank}" if world_size > 1 else ""
    return 1, f"{''.join(traceback.format_exception(error))}error{where}: {type(error).__name__}: {first_line}"


def _watch(finished: threading.Event) -> None:
    """A process that waits in a collective would not notice that another has failed."""
    with suppress(dist.DistError):
        while not finished.wait(0.5):
            if rendezvous.has_failure():
                _fail(1, "error: another process failed", can_meet=True)


def _fail(status: int, message: str, can_meet: bool) -> NoReturn:
    _failing.acquire()
    _, rank, world_size = world_info_from_env()
    first = [rank, status, message]

    def agree() -> None:
        with suppress(RunError):
            rendezvous.job_store(PATIENCE * 6)  # a mistake in the config comes before the processes have met
        first[:] = json.loads(rendezvous.job_store().compare_set("failure", "", json.dumps(first)))

    if together := world_size > 1 and can_meet:
        _at_most(PATIENCE if rendezvous.has_met() else PATIENCE * 7, agree)
    if first[0] == rank:
        with suppress(OSError):
            print("\n" * sys.stdout.isatty() + message, file=sys.stderr, flush=True)
    if rank in (0, first[0]):
        for clean_up in clean_ups:
            with suppress(Exception):
                clean_up(str(first[2]).rpartition("\nerror")[2].removeprefix("error").lstrip(": "))
    if together:
        _meet("reported", wait=True)  # a launcher kills the others when the first one exits
        _meet("left", wait=rank == 0)
    with suppress(OSError):
        sys.stdout.flush()
    os._exit(int(first[1]))  # type: ignore[call-overload]  # an orderly exit would wait for the process group


def _meet(place: str, wait: bool) -> None:
    def arrive() -> None:
        count = rendezvous.job_store().add(place, 1)
        while wait and count < world_info_from_env()[2]:
            time.sleep(0.02)
            count = rendezvous.job_store().add(place, 0)

    _at_most(PATIENCE, arrive)


def _at_most(seconds: float, work: Callable[[], None]) -> None:
    """The store has no timeouts for a link that is down."""

    def attempt() -> None:
        with suppress(Exception):
            work()

    thread = threading.Thread(target=attempt, daemon=True)
    thread.start()
    thread.join(seconds)
