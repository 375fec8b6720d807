"""Ends a script that fails: one message from one process, a status that tells the kind, and no process left behind."""

import errno
import gc
import io
import json
import os
import re
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple, NoReturn

import torch
import torch.distributed as dist

from . import rendezvous, stopping
from .errors import RunError, UserError, cause_of
from .processes import is_distributed, is_main_process, world_info_from_env

PATIENCE = 5.0  # seconds to spend on telling the other processes
LOST_PEER = re.compile(r"gloo/transport|Connection (closed|reset)|Timed out waiting")
LONGEST_CAUSE = 3000  # characters


class Failure(NamedTuple):
    status: int
    cause: str
    traceback: str = ""  # only of a fault that the cause does not explain


clean_ups: list[Callable[[Failure], Any]] = []
_failing = threading.Lock()


def run_script(main: Callable[[], Any]) -> None:
    """Runs `main` as the whole of this process's work."""
    gc.set_threshold(50_000)  # the default of 700 slows the imports that are still to come
    stopping.own_the_process()
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # for a terminal that takes only ASCII
    finished = threading.Event()
    watchdog = threading.Thread(target=_watch, args=[finished], daemon=True)
    if world_info_from_env()[2] > 1:
        watchdog.start()
    try:
        main()
    except KeyboardInterrupt:
        os._exit(130)
    except Exception as error:
        _fail(diagnose(error), can_meet=not isinstance(error, ConnectionError))
    finished.set()
    if rendezvous.has_met():
        watchdog.join(PATIENCE)
        _meet("left", wait=dist.get_rank() == 0)  # the store may live in rank 0
        dist.destroy_process_group()


@contextmanager
def on_failure(clean_up: Callable[[Failure], Any]) -> Iterator[None]:
    """Calls `clean_up` if the block raises, or if another process fails meanwhile."""
    clean_ups.append(clean_up)
    try:
        yield
    except BaseException as error:
        if is_distributed() and stopping.owns_the_process():
            raise  # `run_script` calls it, once the processes agree on which of them failed first
        clean_ups.remove(clean_up)
        if is_main_process():
            with suppress(Exception):
                clean_up(diagnose(error))
        raise
    clean_ups.remove(clean_up)


def diagnose(error: BaseException) -> Failure:
    _, rank, world_size = world_info_from_env()
    if isinstance(error, UserError | RunError | ConnectionError):
        return Failure(2 if isinstance(error, UserError) else 1, _shortened(str(error)))
    cause = _shortened(cause_of(error))
    # torch gives these faults no type of their own.
    if "NCCL" in cause:
        return Failure(1, f"on rank {rank}: {cause} To see more, set NCCL_DEBUG=INFO.")
    if isinstance(error, torch.OutOfMemoryError) or re.search("can't allocate memory|out of memory", cause):
        return Failure(1, f"out of memory. Lower train.micro_batch_size, which leaves the result as it is. ({cause})")
    if world_size > 1 and (isinstance(error, dist.DistError) or LOST_PEER.search(cause)):
        return Failure(1, f"{rendezvous.lost_contact()} ({cause})")
    if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
        return Failure(1, f"{error}. Make room, and run the same command to continue.")
    where = f"on rank {rank}: " if world_size > 1 else ""
    return Failure(1, f"{where}{type(error).__name__}: {cause}", "".join(traceback.format_exception(error)))


def _shortened(text: str) -> str:
    half = LONGEST_CAUSE // 2
    return text if len(text) <= LONGEST_CAUSE else f"{text[:half]} [...] {text[-half:]}"


def _watch(finished: threading.Event) -> None:
    """A process that waits in a collective would not notice that another has failed."""

    def look() -> None:
        try:
            rendezvous.show_life()
            if rendezvous.has_failure():
                news.set()
        except dist.DistError:  # the launcher has died, and its store with it
            finished.set()

    news = threading.Event()
    while not finished.wait(0.5):
        if not _at_most(rendezvous.timeout + PATIENCE, look):
            _fail(Failure(1, rendezvous.lost_contact()), can_meet=False)
        if news.is_set():
            _fail(Failure(1, "another process failed"), can_meet=True)


def _fail(own: Failure, can_meet: bool) -> NoReturn:
    _failing.acquire()
    _, rank, world_size = world_info_from_env()
    first: list[Any] = [rank, *own]

    def agree() -> None:
        with suppress(RunError):
            rendezvous.meet(PATIENCE * 6)  # a mistake in the config comes before the processes have met
        first[:] = json.loads(rendezvous.job_store().compare_set("failure", "", json.dumps(first)))

    if together := world_size > 1 and can_meet:
        _at_most(PATIENCE if rendezvous.has_met() else PATIENCE * 7, agree)
    culprit, failure = first[0], Failure(*first[1:])
    if rank == culprit:
        with suppress(OSError):
            print(
                "\n" * sys.stdout.isatty() + f"{failure.traceback}error: {failure.cause}", file=sys.stderr, flush=True
            )
    if rank in (0, culprit):
        for clean_up in list(clean_ups):
            with suppress(Exception):
                clean_up(failure)
    if together:
        _meet("reported", wait=True)  # a launcher kills the others when the first one exits
        _meet("left", wait=rank == 0)
    with suppress(OSError):
        sys.stdout.flush()
    os._exit(failure.status)  # an orderly exit would wait for the process group


def _meet(place: str, wait: bool) -> None:
    def arrive() -> None:
        count = rendezvous.job_store().add(place, 1)
        while wait and count < world_info_from_env()[2]:
            time.sleep(0.02)
            count = rendezvous.job_store().add(place, 0)

    _at_most(PATIENCE, arrive)


def _at_most(seconds: float, work: Callable[[], None]) -> bool:
    """Whether the work ended in time. The store has no timeouts for a link that is down."""

    def attempt() -> None:
        with suppress(Exception):
            work()

    thread = threading.Thread(target=attempt, daemon=True)
    thread.start()
    thread.join(seconds)
    return not thread.is_alive()
