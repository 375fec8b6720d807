"""A launch's hold on its run folder: no other launch can enter it, and this one writes only while it is still there."""

import errno
import fcntl
import os
import secrets
from contextlib import suppress
from pathlib import Path
from typing import IO

from ..utils import RunError, UserError, get_world_size, is_main_process, warn
from ..utils.rendezvous import from_all, from_main, poll

LOCK = ".lock"
_open: dict[Path, IO[str]] = {}
_identities: dict[Path, os.stat_result] = {}  # of the locks. They outlive the hold, as a failure is recorded after it


def claim(run: Path) -> None:
    """Every process must call this."""
    probe = run / from_main(lambda: _take_lock(run))
    blind = sum(from_all(lambda: not poll(probe.exists, 3)))  # a network file system may take a moment
    if is_main_process():
        probe.unlink()
    if blind:
        raise UserError(
            f"{blind} of {get_world_size()} processes cannot see {run}: "
            "run.dir must be on a file system that all machines share"
        )
    if not is_main_process():
        _open[run] = (run / LOCK).open()
    _identities[run] = os.fstat(_open[run].fileno())


def release(run: Path) -> None:
    if lock := _open.pop(run, None):
        lock.close()


def require_own(run: Path) -> None:
    """Call it before writing. The path may lead to another run by now."""
    if identity := _identities.get(run):
        with suppress(FileNotFoundError, NotADirectoryError):
            if os.path.samestat(identity, os.stat(run / LOCK)):
                return
        raise RunError(f"{run} was moved or deleted, so this launch ends. To continue, give its new place as run.dir")


def _take_lock(run: Path) -> str:
    """The system frees this kind of lock when its process dies, and loader workers do not inherit it."""
    try:
        _open[run] = lock = (run / LOCK).open("a")
    except OSError as error:
        raise UserError(f"run.dir: cannot write in {run}: {error.strerror}") from None
    try:
        fcntl.lockf(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        if error.errno in (errno.EAGAIN, errno.EACCES):
            release(run)
            raise UserError(f"{run} is in use by another launch") from None
        warn(f"{run} cannot be locked ({error.strerror}), so take care to launch it only once")
    for leftover in run.glob(".partial-*"):
        with suppress(OSError):
            leftover.unlink()
    probe = run / f".partial-{secrets.token_hex(8)}"
    probe.touch()
    return probe.name
