"""Keeps a second launch out of a run folder."""

import errno
import fcntl
import os
import secrets
import shutil
from contextlib import suppress
from pathlib import Path

from ..console import warn
from ..distributed.rendezvous import run_on_each, run_on_main
from ..errors import UserError
from ..ranks import get_world_size, is_main_process

LOCK = ".lock"


class FolderLock:
    """Keeps other launches out of a run folder, and checks that all ranks see the same one. Collective."""

    def __init__(self, run: Path) -> None:
        self.run, self.path = run, run / LOCK
        probe = run_on_main(self._acquire)
        blind = sum(run_on_each(lambda: probe not in _fresh_listing(run)))
        if is_main_process():
            (run / probe).unlink()
        if blind:
            raise UserError(
                f"{blind} of {get_world_size()} processes cannot see {run}: "
                "run.dir must be on a file system that all machines share"
            )
        if not is_main_process():
            self._file = self.path.open()
        self._identity = os.fstat(self._file.fileno())

    def is_in_place(self) -> bool:
        with suppress(FileNotFoundError, NotADirectoryError):
            return os.path.samestat(self._identity, os.stat(self.path))
        return False

    def release(self) -> None:
        self._file.close()

    def _acquire(self) -> str:
        """The system frees this kind of lock when its process dies, and loader workers do not inherit it."""
        try:
            self._file = self.path.open("a")
        except OSError as error:
            raise UserError(f"run.dir: cannot write in {self.run}: {error.strerror}") from None
        try:
            fcntl.lockf(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            if error.errno in (errno.EAGAIN, errno.EACCES):
                self.release()
                raise UserError(f"{self.run} is in use by another launch") from None
            warn(f"{self.run} cannot be locked ({error.strerror}), so take care to launch it only once")
        for leftover in self.run.glob(".partial-*"):
            with suppress(OSError):
                shutil.rmtree(leftover) if leftover.is_dir() else leftover.unlink()
        probe = self.run / f".partial-{secrets.token_hex(8)}"
        probe.touch()
        return probe.name


def _fresh_listing(folder: Path) -> list[str]:
    """Listing a folder makes NFS forget which names it did not find there, so this lists each one on the way."""
    names: list[str] = []
    for step in [*reversed(folder.absolute().parents), folder]:
        try:
            names = os.listdir(step)
        except OSError:
            names = []
    return names
