"""Saves a run's state in the background, and keeps the newest and the best checkpoints.

checkpoint.py has the format of a single one, and its atomic commit.
"""

import os
import secrets
import shutil
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from ..console import warn
from ..distributed.rendezvous import Job, barrier, collect_on_main, run_on_main
from ..errors import RunError
from ..files import atomic_write, fsync
from ..ranks import get_rank
from ..remote import fetch
from . import checkpoint
from .checkpoint import BEST, KEEP, LATEST, ORDERS, STATE, Snapshot, list_checkpoints, shard_name, step_of
from .storage import Storage


class Checkpointer:
    """Each rank writes its shard from a thread, and tells rank 0 its checksum, which then commits the checkpoint.

    They tell each other through the job's store, since on NFS a rank may not see another's new file for a minute.
    """

    def __init__(
        self,
        storage: Storage,
        get_state: Callable[[], dict[str, Any]],
        keep: int,
        keep_every: int | None = None,
        check_folder: Callable[[], None] = lambda: None,
        is_sender: bool = False,
    ) -> None:
        self.storage, self.run, self.get_state, self.check_folder = storage, storage.run, get_state, check_folder
        self.is_sender = is_sender  # of the other files on this machine
        self.keep, self.keep_every = {LATEST: keep, BEST: 1}, keep_every
        self.get_orders: Callable[[], dict[str, np.ndarray]] = dict
        self._orders: dict[str, np.ndarray] = {}  # that the checkpoint which is being written names
        self.writing: Future[None] | None = None
        self._writer = ThreadPoolExecutor(1)
        self._launch = run_on_main(lambda: secrets.token_hex(4))  # so that no earlier launch's shard is taken for ours
        self._key = ""  # of the last save, in the job's store
        self._spared: set[Path] = set()

    def save(self, step: int, latest: bool, best: bool) -> None:
        """Starts a checkpoint, and returns when the state is copied. Collective."""
        self.wait()
        snapshot, self._orders = checkpoint.take_snapshot(self.get_state(), get_rank()), self.get_orders()
        kinds = [kind for kind, is_wanted in [(BEST, best), (LATEST, latest)] if is_wanted]
        self._key = key = Job.current.next_key() if Job.current else ""
        self.writing = self._writer.submit(self._write, step, kinds, snapshot, get_rank(), key, prune=True)
        if (job := Job.current) and job.rank == 0:
            self.writing.add_done_callback(lambda done: job.store.set(f"{key}/is_saved", str(not done.exception())))

    def is_last_one_saved(self) -> bool:
        """Waits until rank 0 has committed it. Unlike `wait`, one rank can call this alone."""
        if self.writing and (job := Job.current):
            return job.wait_for(f"{self._key}/is_saved") == b"True"
        return not (self.writing and self.writing.exception())

    def save_after_fault(self, step: int, alone: bool) -> None:
        """Writes a checkpoint now, and removes no other. Collective, unless this rank has the whole state `alone`."""
        self.wait_quietly()
        rank = 0 if alone else get_rank()
        snapshot, self._orders = checkpoint.take_snapshot(self.get_state(), rank), self.get_orders()
        self._write(step, [LATEST], snapshot, rank, "" if alone else "fault/shard", prune=False)

    def wait(self) -> None:
        """Waits until the last checkpoint is on the disk, however slow that is. Collective."""
        if writing := self.writing:
            writing.result()
            barrier()
            self.writing = None

    def wait_quietly(self) -> None:
        """Lets this rank's writing end, without its error or the other ranks."""
        if writing := self.writing:
            writing.exception()

    def raise_if_failed(self) -> None:
        if self.writing and self.writing.done():
            self.writing.result()

    def _write(self, step: int, kinds: list[str], snapshot: Snapshot, rank: int, key: str, prune: bool) -> None:
        """The ranks meet under the `key`. Without one, this rank writes alone."""
        *copies, folder = [self.run / kind / f"step-{step}" for kind in kinds]
        partial = folder.with_name(f".partial-{folder.name}-{self._launch}")

        def write_own_part() -> str:
            with _explaining_failure(folder):
                if rank and self.is_sender:  # what a task has written on this machine goes before the commit too
                    self.storage.send()
                if rank >= snapshot.shards:
                    return ""
                self.check_folder()
                checksum = checkpoint.write_shard(partial, snapshot, rank)
                self.storage.send_shard(partial / shard_name(rank), [folder, *copies])
                return checksum

        try:
            checksums = collect_on_main(write_own_part, key)
            if rank == 0:
                with _explaining_failure(folder):
                    self._write_orders()
                    checkpoint.write_manifest(partial, snapshot, checksums)
                    self._commit(partial, copies, folder)
                    for kind in kinds if prune else ():
                        self._prune(kind, step)
                    self._prune_orders()
        except RunError:
            self.check_folder()  # the path may lead to another's folder by now
            for leftover in self.run.glob("*/.partial-*") if rank == 0 else ():
                shutil.rmtree(leftover, ignore_errors=True)
            raise

    def _write_orders(self) -> None:
        stored = {file.name for file in self.storage.glob(f"{ORDERS}/*")}
        for name in self._orders.keys() - stored:
            (self.run / ORDERS).mkdir(exist_ok=True)
            with atomic_write(self.run / ORDERS / name) as partial, partial.open("wb") as content:
                np.save(content, self._orders[name])

    def _prune_orders(self) -> None:
        if others := [file for file in self.storage.glob(f"{ORDERS}/*.npy") if file.name not in self._orders]:
            states = [fetch(folder / STATE).read_text() for folder in list_checkpoints(self.run, LATEST, BEST)]
            for file in others:
                if not any(file.name in state for state in states):
                    self.storage.remove(file)
                    file.unlink(missing_ok=True)

    def _commit(self, partial: Path, copies: list[Path], folder: Path) -> None:
        self.check_folder()
        if (log := self.run / "metrics.jsonl").exists():  # on another machine it need not
            fsync(log)  # its lines up to this step are never written again
        self.storage.send()
        for copy in copies:
            self.commit(checkpoint.duplicate(partial, copy.with_name(partial.name)), copy)
        if folder.parent.name == LATEST and self.keep_every and step_of(folder) % self.keep_every == 0:
            (partial / KEEP).touch()
        self.commit(partial, folder)

    def commit(self, partial: Path, folder: Path) -> None:
        self.storage.commit(partial, folder)
        checkpoint.commit(partial, folder)

    def _prune(self, kind: str, step: int) -> None:
        earlier = [folder for folder in list_checkpoints(self.run, kind) if step_of(folder) <= step]
        for old in earlier[self.keep[kind] :]:
            if old not in self._spared and not os.path.exists(old / KEEP):
                try:
                    self.storage.remove(old)
                    checkpoint.remove(old)
                except OSError as error:
                    self._spared.add(old)
                    warn(f"cannot remove the old checkpoint {old}: {error.strerror or error}")
        self.storage.remove_leftovers(kind, step)
        for leftover in (self.run / kind).glob(".partial-*"):
            if not leftover.name.endswith(self._launch):  # a rank may be saving after a fault
                shutil.rmtree(leftover, ignore_errors=True)


@contextmanager
def _explaining_failure(folder: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise RunError(f"cannot write {folder}: {error.strerror}. Earlier checkpoints are intact.") from None
