"""Where a run is kept. Each machine works in a local folder, and for a run in a bucket one object sends and fetches."""

import re
import shutil
import threading
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

from ..remote import (
    FETCHED,
    ONLY_IF_NEW,
    Stat,
    as_url,
    ask,
    fetch,
    listing,
    local_path,
    only_if_unchanged,
    side_by_side,
    url_of,
)
from .checkpoint import BEST, KEEP, LATEST, ORDERS, OUR_FILES, SUMS, list_checkpoints, step_of
from .lease import Lease

RECORDS = ["task.json", "config.yaml", "summary.json", "launches.jsonl", "evaluations.jsonl"]
CHECKPOINT = re.compile(rf"(.*)/((?:{LATEST}|{BEST})/step-\d+)")
# A launch that goes on fetches all else, such as what the task has written. These it fetches when it needs them.
NOT_UP_FRONT = re.compile(
    rf"({LATEST}|{BEST}|{ORDERS}|pretrained|wandb/[^/]+)/.*|(model|ema|reference)\.safetensors|\.(lease|lock).*"
)
OF_THE_MAIN_PROCESS = re.compile(r"(code|media|tensorboard)/.*|metrics\.jsonl|trace\.json")
SMALL_FILE, LARGE_FILE = 1 << 20, 100 << 20  # bytes


class Storage:
    """A run in a folder, where all that is written is in its place."""

    def __init__(self, run: Path) -> None:
        self.run = run

    def glob(self, pattern: str) -> list[Path]:
        return list(self.run.glob(pattern))

    def send(self, *names: str) -> None:
        """Sends these files in this order, or else all that have changed but for checkpoints."""

    def send_shard(self, file: Path, folders: list[Path]) -> None:
        """Hands over a file of checkpoints that are not committed yet."""

    def commit(self, partial: Path, folder: Path) -> None:
        """Sends the rest of a checkpoint, which then counts."""

    def remove(self, path: Path, keep_as: Path | None = None) -> None:
        """Removes what the store has of a file or a checkpoint, and leaves the local one to the caller."""

    def remove_leftovers(self, kind: str, step: int) -> None:
        """Removes checkpoints up to that step whose upload was cut short."""

    def make_room(self, step: int) -> None:
        """Lets the checkpoint of that step be replaced."""


class Bucket(Storage):
    """A run at a URL. Its checkpoints are empty local folders, until `fetch` is asked for a file of one."""

    def __init__(self, run: Path, lease: Lease | None = None) -> None:
        super().__init__(run)
        self.lease = lease
        self.files: dict[Path, Stat | None] = {}  # that the store is known to have
        self._sent: dict[Path, tuple[int, ...]] = {}  # the stamp of each local file that the store has too
        self._sending = threading.RLock()

    def open(self) -> None:
        self.files = listing(self.run)
        for file in [file for file in self.files if file.name == SUMS and CHECKPOINT.fullmatch(str(file.parent))]:
            file.parent.mkdir(parents=True, exist_ok=True)
            if file.with_name(KEEP) in self.files:
                file.with_name(KEEP).touch()
        at_the_top = [self.run, self.run / "wandb"]
        small = [
            file for file, stat in self.files.items() if file.parent in at_the_top and stat and stat.size < SMALL_FILE
        ]
        self._fetch_all([*small, *(self.run / name for name in RECORDS)], is_main=False)

    def fetch_for_loading(self) -> None:
        """Brings what the task has written, as it may read that again. A larger file is taken for an export."""
        self._fetch_all([file for file, stat in self.files.items() if stat and stat.size < LARGE_FILE], is_main=False)

    def fetch_for_training(self, is_main: bool) -> None:
        self._fetch_all(self.files, is_main)

    def _fetch_all(self, files: Iterable[Path], is_main: bool) -> None:
        names = {file: file.relative_to(self.run).as_posix() for file in files if file in self.files}
        wanted = [file for file, name in names.items() if not NOT_UP_FRONT.fullmatch(name) and file != self.run]
        wanted = [file for file in wanted if is_main or not OF_THE_MAIN_PROCESS.fullmatch(names[file])]
        side_by_side(fetch, wanted)
        self._sent |= {file: _stamp(file) for file in wanted if file.exists()}

    def glob(self, pattern: str) -> list[Path]:
        from fsspec.utils import glob_translate

        regex = re.compile(glob_translate(pattern) + "|" + glob_translate(f"{pattern}/**"))
        listed = [file for file in self.files if regex.match(file.relative_to(self.run).as_posix())]
        return list(dict.fromkeys([*super().glob(pattern), *listed]))

    def send(self, *names: str) -> None:
        with self._sending:
            self._confirm()
            if names:
                for name in names:
                    self._send_if_changed(self.run / name)
                return
            files = [file for file in self.run.rglob("*") if self._is_sent_as_it_changes(file)]
            side_by_side(self._send_if_changed, [file for file in files if file != self.run / "summary.json"])
            for gone in [file for file in self._sent if not file.exists()]:
                self.remove(gone)
            self._send_if_changed(self.run / "summary.json")  # last, as it says what else is there

    def _is_sent_as_it_changes(self, file: Path) -> bool:
        parts = file.relative_to(self.run).parts
        is_hidden = any(part.startswith((".partial-", ".lease-", ".lock")) for part in parts)
        return parts[0] not in (LATEST, BEST) and not is_hidden and file.is_file() and not file.is_symlink()

    def _send_if_changed(self, file: Path) -> None:
        try:
            stamp, is_known = _stamp(file), file in self.files or not self.lease  # the task may rename a copy
            is_a_new_copy = stamp[1] == FETCHED and is_known and file not in self._sent
            if stamp != self._sent.get(file) and not is_a_new_copy:
                self._put(file, file)
            self._sent[file] = stamp
        except FileNotFoundError:
            if file.exists():  # then it is the bucket that is gone
                raise

    def send_shard(self, file: Path, folders: list[Path]) -> None:
        if folders := [folder for folder in folders if not self._is_committed(folder)]:
            self._put(file, folders[0] / file.name)
        for folder in folders[1:]:
            self._confirm()
            self._copy(folders[0] / file.name, folder / file.name)
        file.unlink()

    def commit(self, partial: Path, folder: Path) -> None:
        """One that is there stays, as its files cannot be replaced at once. It is of the same step, and as good."""
        files = sorted(partial.iterdir(), key=lambda file: file.name == SUMS)
        if self._is_committed(folder):
            for file in [file for file in files if file.name != KEEP]:
                file.unlink()
            files = [file for file in files if file.name == KEEP]
        for file in files:
            if file.name == SUMS:
                self._confirm()
            self._put(file, folder / file.name)

    def remove(self, path: Path, keep_as: Path | None = None) -> None:
        self._confirm()
        files = sorted(listing(path), key=lambda file: file.name != SUMS)
        is_ours = all(file == path or (OUR_FILES.fullmatch(file.name) and file.name != KEEP) for file in files)
        if not (is_ours or keep_as):
            raise OSError("it holds files that the run did not make")
        for file in files if keep_as else ():
            self._copy(file, Path(str(keep_as), file.name))
        for file in files:
            with suppress(FileNotFoundError):
                self._write(file, lambda filesystem, key: filesystem.rm_file(key))
            self.files.pop(file, None)
        self._sent.pop(path, None)

    def remove_leftovers(self, kind: str, step: int) -> None:
        folders = {file.parent for file in list(self.files) if file.parent.parent == self.run / kind}
        for folder in [folder for folder in folders if CHECKPOINT.fullmatch(str(folder)) and step_of(folder) <= step]:
            if folder / SUMS not in self.files and not self._is_committed(folder):
                with suppress(OSError):
                    self.remove(folder)

    def make_room(self, step: int) -> None:
        """Not if it is the only one, as a kill would then leave none."""
        folder = self.run / LATEST / f"step-{step}"
        if folder in (folders := list_checkpoints(self.run, LATEST, BEST)) and len(folders) > 1:
            self.remove(folder / SUMS)

    def _is_committed(self, folder: Path) -> bool:
        return folder / SUMS in listing(folder, recursive=False)

    def _put(self, file: Path, target: Path) -> None:
        """A launch that has lost its lease must not replace what the next one wrote, however late its upload lands."""

        def put(**condition: str) -> None:
            self._write(target, lambda filesystem, key: filesystem.put_file(str(file), key, **condition))

        condition = ONLY_IF_NEW
        if target in self.files:
            condition = only_if_unchanged(target)
            self._confirm()  # so what is there now is not the next launch's
        try:
            put(**condition)
        except FileExistsError:  # our own first try may have arrived
            self._confirm()
            put()
        self.files[target] = None

    def _copy(self, source: Path, target: Path) -> None:
        self._write(source, lambda filesystem, key: filesystem.cp_file(key, url_of(target)))

    def _write(self, path: Path, request: Callable[[Any, str], object]) -> None:
        """Each try needs the lease, as another launch may take over while the store is out of reach."""

        def with_the_lease(filesystem: Any, key: str) -> None:
            if self.lease:
                self.lease.confirm(unless_recent=True)
            request(filesystem, key)

        ask(url_of(path), with_the_lease)

    def _confirm(self) -> None:
        if self.lease:
            self.lease.confirm()


def _stamp(file: Path) -> tuple[int, ...]:
    return (stat := file.stat()).st_size, stat.st_mtime_ns, stat.st_ino


def storage_of(run: Path) -> Storage:
    return Bucket(run) if url_of(run) else Storage(run)


def open_run(name: str | Path, root: Path | None = None, to_load: bool = False) -> Path:
    """Returns the local path of a run or of one of its checkpoints. Of a URL, the small files are fetched now."""
    path = local_path(name, root)
    if as_url(name):
        run = Path(found[1]) if (found := CHECKPOINT.fullmatch(str(path))) else path
        if not root:  # an earlier call may have left it
            shutil.rmtree(run, ignore_errors=True)
        (bucket := Bucket(run)).open()
        if to_load:
            bucket.fetch_for_loading()
    return path


def open_runs(name: str | Path, depth: int = 8) -> Path:
    """Returns the local path of a folder of runs. Of a URL, only each run's records are fetched."""

    def look(folder: Path, depth: int) -> None:
        entries = listing(folder, recursive=False)
        if records := [path for path in entries if path.name in [*RECORDS, "metrics.jsonl"]]:
            side_by_side(fetch, [path for path in records if path.name in RECORDS])
        elif depth:
            children = [path for path, stat in entries.items() if not stat and path != folder and path.name[0] != "."]
            side_by_side(lambda child: look(child, depth - 1), children)

    path = local_path(name)
    if as_url(name):
        shutil.rmtree(path, ignore_errors=True)
        look(path, depth)
    return path
