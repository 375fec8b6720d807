"""How a script ends after a fault: on all ranks, with one message.

A launcher alone would not do. When rank 1 raises, the others fail in their next collective, and whichever exits first
is blamed, so the cause is lost. Without a launcher, a rank that waits for a dead one is never ended. So the first rank
to fail puts its cause in the job's store, and a watchdog thread in every other rank sees it there.
"""

import errno
import functools
import gc
import io
import json
import os
import re
import signal
import sys
import threading
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple, NoReturn, ParamSpec, TypeVar

import torch
import torch.distributed as dist

from ..console import note
from ..errors import RunError, UserError, cause_of, user_frames
from ..ranks import is_distributed, is_main_process, world_info_from_env
from ..redaction import hide
from .rendezvous import FAREWELL, Job, Unreachable, attempt, lost_contact, poll, rendezvous

LOST_PEER = re.compile(r"gloo/transport|Connection (closed|reset)|Timed out waiting")
LONGEST_CAUSE = 3000  # characters
Arguments = ParamSpec("Arguments")
T = TypeVar("T")


class Failure(NamedTuple):
    status: int
    cause: str
    traceback: str = ""
    advice: str = ""  # from the error's notes
    micro_batch_size: int | None = None  # for the next launch, if memory ran out


@dataclass
class Process:
    """What belongs to the process as a whole, as its signals and its exit do."""

    is_script: bool = False  # as opposed to a notebook, whose signals and exit are not ours
    got_sigusr1: bool = False  # before there was a run to stop
    clean_ups: list[Callable[[Failure], object]] = field(default_factory=list)
    restarts: dict[str, Any] = field(default_factory=dict)  # by the config that was asked for
    clean_up_seconds: float = 0  # that the other ranks wait for those of rank 0
    failing: threading.Lock = field(default_factory=threading.Lock)  # the watchdog and the main thread may both fail


this_process = Process()


def restart_if_out_of_memory(train: Callable[Arguments, T]) -> Callable[Arguments, T]:
    """For train.micro_batch_size=auto on one process: calls the function again, to go on at half the size."""

    @functools.wraps(train)
    def restarting(*args: Arguments.args, **kwargs: Arguments.kwargs) -> T:
        while True:
            try:
                return train(*args, **kwargs)
            except Exception as error:
                if not (this_process.restarts and vars(error).get("micro_batch_size")):
                    raise
            note("memory ran out, so the run goes on with micro-batches of half the size")
            gc.collect()
            torch.cuda.empty_cache()

    return restarting


def run_script(main: Callable[[], object]) -> None:
    """Runs `main` as the whole of this process's work. A fault ends every rank, with one message and a status."""
    gc.set_threshold(50_000)  # the default of 700 slows the imports that are still to come
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # for a terminal that takes only ASCII
    this_process.is_script = True
    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.signal(signal.SIGUSR1, lambda *_: setattr(this_process, "got_sigusr1", True))
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGUSR1])  # which the project held back during the imports

    is_alone = world_info_from_env()[2] == 1
    if is_alone and _is_under_a_debugger():
        return _run_under_a_debugger(main)
    finished = threading.Event()
    watchdog = threading.Thread(target=_watch_the_others, args=[finished], daemon=True)
    if not is_alone:
        watchdog.start()
    try:
        restart_if_out_of_memory(main)()
    except KeyboardInterrupt:
        os._exit(130)
    except Exception as error:
        _fail(diagnose(error), can_tell_others=not isinstance(error, Unreachable))
    finished.set()
    if Job.current:
        watchdog.join(FAREWELL)
        Job.current.leave()
        dist.destroy_process_group()


def _run_under_a_debugger(main: Callable[[], object]) -> None:
    """A post-mortem needs the exception itself, and that of the user's code rather than our message about it."""
    try:
        main()
    except (UserError, RunError) as error:
        origin = error.__cause__
        raise (origin if origin and user_frames(origin) else error) from None


def _is_under_a_debugger() -> bool:
    callers = {frame.f_globals.get("__name__") for frame, _ in traceback.walk_stack(None)}
    return "bdb" in callers or "pydevd" in sys.modules


@contextmanager
def on_failure(clean_up: Callable[[Failure], object]) -> Iterator[None]:
    """Calls `clean_up` if the block raises, or if another rank fails meanwhile."""
    this_process.clean_ups.append(clean_up)
    try:
        yield
    except BaseException as error:
        if is_distributed() and this_process.is_script:
            raise  # `run_script` calls it, once the ranks agree on which of them failed first
        this_process.clean_ups.remove(clean_up)
        if is_main_process():
            with suppress(Exception):
                clean_up(diagnose(error))
        raise
    this_process.clean_ups.remove(clean_up)


def diagnose(error: BaseException) -> Failure:
    """Says what went wrong. Whatever the user's code raised comes with their frames."""
    status, cause, frames, *_ = _explain(error)
    advice = "".join(f"\n{note}" for note in getattr(error, "__notes__", []))
    return Failure(status, hide(cause), hide(frames), hide(advice), vars(error).get("micro_batch_size"))


def _explain(error: BaseException) -> Failure:
    _, rank, world_size = world_info_from_env()
    if isinstance(error, UserError | RunError):
        origin = error.__cause__
        frames = _format_traceback(origin) if origin and user_frames(origin) else ""
        return Failure(2 if isinstance(error, UserError) else 1, _shorten(str(error)), frames)

    # torch gives these faults no type of their own.
    cause, own_lines = _shorten(cause_of(error)), "".join(traceback.format_list(user_frames(error)))
    if "NCCL" in cause:
        return Failure(1, f"on rank {rank}: {cause} To see more, set NCCL_DEBUG=INFO.", own_lines)
    if is_out_of_memory(error):
        advice = (
            "Lower train.micro_batch_size. That keeps the result, unless a micro-batch's examples act on each other"
        )
        of_ddp = " Without FSDP, distributed.overlap=false frees a copy of the gradients." * (world_size > 1)
        return Failure(1, f"out of memory. {advice}, as in a collate that mixes them.{of_ddp} ({cause})", own_lines)
    if world_size > 1 and is_lost_contact(error):
        return Failure(1, f"{lost_contact()} ({cause})")
    if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
        return Failure(1, f"{error}. Make room, and run the same command to continue.", own_lines)
    where = f"on rank {rank}: " if world_size > 1 else ""
    return Failure(1, f"{where}{type(error).__name__}: {cause}", _format_traceback(error))


def is_out_of_memory(error: BaseException) -> bool:
    is_told = re.search("can't allocate memory|out of memory", str(error))
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or bool(is_told)


def is_lost_contact(error: BaseException) -> bool:
    return isinstance(error, dist.DistError) or (isinstance(error, RuntimeError) and bool(LOST_PEER.search(str(error))))


def _format_traceback(error: BaseException) -> str:
    report = traceback.TracebackException.from_exception(error)
    report.__notes__ = None  # they follow the cause
    return "".join(report.format())


def _shorten(text: str) -> str:
    half = LONGEST_CAUSE // 2
    return text if len(text) <= LONGEST_CAUSE else f"{text[:half]} [...] {text[-half:]}"


def _watch_the_others(finished: threading.Event) -> None:
    """The watchdog. A rank that waits in a collective would not notice that another has failed."""
    has_failed = threading.Event()

    def look() -> None:
        try:
            if Job.current and Job.current.has_failure():
                has_failed.set()
        except dist.DistError:  # rank 0 is gone, which the main thread finds in its next wait
            finished.set()

    while not finished.wait(0.5):
        if Job.current and not attempt(look, Job.current.timeout + FAREWELL):
            _fail(Failure(1, lost_contact()), can_tell_others=False)
        if has_failed.is_set():
            _fail(Failure(1, "another process failed"), can_tell_others=True)


def _fail(failure: Failure, can_tell_others: bool) -> NoReturn:
    this_process.failing.acquire()
    _, rank, world_size = world_info_from_env()
    is_shared = world_size > 1 and can_tell_others
    culprit, failure = _agree_on_first_failure(rank, failure) if is_shared else (rank, failure)
    if rank == culprit:
        past_the_bar = "\n" if sys.stdout.isatty() else ""
        with suppress(OSError):
            print(
                f"{past_the_bar}{failure.traceback}error: {failure.cause}{failure.advice}", file=sys.stderr, flush=True
            )
    if rank in (0, culprit):
        for clean_up in this_process.clean_ups[::-1]:
            with suppress(Exception):
                clean_up(failure)
    if is_shared and (job := Job.current):  # a launcher kills the others when the first one exits
        if rank == 0:
            attempt(lambda: job.store.set("cleaned up", ""), FAREWELL)
        elif this_process.clean_up_seconds:
            attempt(lambda: poll(lambda: job.store.check(["cleaned up"])), this_process.clean_up_seconds)
        job.sign("reported", wait=True)
        job.leave()
    with suppress(OSError):
        sys.stdout.flush()
    os._exit(failure.status)  # an orderly exit would wait for the process group


def _agree_on_first_failure(rank: int, failure: Failure) -> tuple[int, Failure]:
    first = [json.dumps([rank, *failure])]

    def claim() -> None:
        with suppress(RunError):
            rendezvous(FAREWELL * 6)  # a mistake in the config comes before the ranks have met
        if Job.current:
            first[0] = Job.current.store.compare_set("failure", "", first[0]).decode()

    attempt(claim, FAREWELL if Job.current else FAREWELL * 7)
    culprit, *fields = json.loads(first[0])
    return culprit, Failure(*fields)
