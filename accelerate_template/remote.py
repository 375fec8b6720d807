"""Files at a URL of fsspec, and their local copies.

The rest of the library works on paths. A copy's path, ROOT/@remote/PROTOCOL/KEY, tells its URL, so `fetch` can bring it
wherever it is needed, and does nothing for any other path.
"""

import atexit
import errno
import fcntl
import functools
import itertools
import os
import re
import secrets
import shutil
import socket
import time
import zlib
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any, NamedTuple, TypeVar

from .console import warn
from .errors import RunError, UserError, cause_of
from .redaction import COPIES_OF_URLS, MARK

T = TypeVar("T")
URL = re.compile(r"([a-z][a-z\d+]+):/(/?)(.+)")  # a Path has made one slash of the two
FIRST_PATIENCE, PATIENCE = 30, 3600  # seconds, for a store that has not answered yet, and for one that has
FETCHED = 10**9  # the time in ns of a copy that is as it came
DRIVERS = {"s3": "s3fs", "s3a": "s3fs", "gs": "gcsfs", "gcs": "gcsfs"}
ONLY_IF_NEW = {"mode": "create"}  # for `put_file`, which else raises FileExistsError
_have_answered: set[str] = set()
_in_use: dict[Path, IO[str]] = {}


class Stat(NamedTuple):
    size: int
    version: int  # changes with the content


def as_url(name: object) -> str | None:
    found = URL.fullmatch(text := str(name))
    if not found or found[1] == "file" or (not found[2] and os.path.exists(text)):
        return None
    return f"{found[1]}://{found[3].rstrip('/')}"


def local_path(name: str | Path, root: Path | None = None) -> Path:
    """Returns the path that a name is, or for a URL that of its copy. By default that is this process's own."""
    if not (url := as_url(name)):
        if "://" in str(name).removeprefix("file://"):
            raise UserError(f"{name} is no folder, and no URL of the form s3://bucket/name")
        return Path(str(name).removeprefix("file://")).expanduser()
    protocol, _, key = url.partition("://")
    if "@" in key.partition("/")[0] and ":" in key.partition("/")[0] or ".." in key.split("/"):
        raise UserError(
            f"a URL of {protocol} can have no password and no `..`. Its driver takes credentials from the environment"
        )
    root = (root or own_scratch(os.getpid())).resolve()
    if str(root.parent) not in COPIES_OF_URLS:
        COPIES_OF_URLS.add(str(root))
    return root / MARK / protocol / key


def url_of(path: Path) -> str | None:
    if MARK not in path.parts:
        return None
    protocol, *key = path.parts[path.parts.index(MARK) + 1 :]
    return f"{protocol}://{'/'.join(key)}"


def name_of(path: Path) -> str:
    """Returns what another launch can find the path by."""
    return url_of(path) or str(path.resolve())


def ask(url: str | None, request: Callable[[Any, str], T], **options: Any) -> T:
    """Calls `request(filesystem, key)`, again and again while the store fails in a way that may pass."""
    import fsspec

    assert url
    protocol, started = url.partition(":")[0], time.monotonic()
    for attempt in itertools.count():
        try:
            filesystem, key = fsspec.url_to_fs(url, **options)  # each time, as its objects do not survive a fork
            filesystem.invalidate_cache()
            result = request(filesystem, key)
        except (FileExistsError, UserError, RunError):
            raise
        except ImportError as error:
            advice = f"pip install {DRIVERS[protocol]}" if protocol in DRIVERS else cause_of(error)
            raise UserError(f"{url} needs a driver: {advice}") from None
        except Exception as error:
            if isinstance(error, FileNotFoundError) and "NoSuchUpload" not in str(error.__cause__):  # a lost reply
                raise
            if "PreconditionFailed" in str(error.__cause__):  # s3fs knows only Amazon's wording of that
                raise FileExistsError(url) from error
            has_answered = protocol in _have_answered
            if _will_not_pass(error) or time.monotonic() - started > (PATIENCE if has_answered else FIRST_PATIENCE):
                kind = RunError if has_answered and not isinstance(error, PermissionError) else UserError
                raise kind(f"cannot use {url}: {cause_of(error)}") from None
            if attempt == 3:
                warn(f"{url} does not answer, and is tried again: {cause_of(error)}")
            time.sleep(min(5, 0.2 * 2 ** min(attempt, 5)))
        else:
            _have_answered.add(protocol)
            return result
    raise AssertionError


def _will_not_pass(error: Exception) -> bool:
    is_of_the_disk = isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT)
    is_refused = getattr(error, "code", None) in (401, 403) or re.search("Credentials|ParamValid", type(error).__name__)
    return bool(is_of_the_disk or is_refused or type(error) in (PermissionError, ValueError, NotImplementedError))


def listing(folder: Path, recursive: bool = True, **options: Any) -> dict[Path, Stat | None]:
    """Returns what the store has under a copy's path, or the one file that it is. A folder has no `Stat`."""

    def request(filesystem: Any, key: str) -> dict[Path, Stat | None]:
        try:
            entries = filesystem.find(key, detail=True).values() if recursive else filesystem.ls(key, detail=True)
        except FileNotFoundError:
            return {}
        named = {entry["name"].lstrip("/"): entry for entry in entries if not entry["name"].endswith("/")}
        inside = {name[len(key.lstrip("/")) :]: entry for name, entry in named.items()}
        return {
            folder / name.lstrip("/"): _stat_of(entry)
            for name, entry in inside.items()
            if name[:1] in ("", "/") and ".." not in name.split("/")
        }

    return ask(url_of(folder), request, **options)


def _stat_of(entry: dict[str, Any]) -> Stat | None:
    version = next((entry[key] for key in ("ETag", "etag", "crc32c", "mtime", "created") if entry.get(key)), "")
    return None if entry["type"] == "directory" else Stat(entry["size"], zlib.crc32(str(version).encode()))


def only_if_unchanged(path: Path) -> dict[str, str]:
    """Is like ONLY_IF_NEW, for replacing the file that the store has now. Only S3's driver offers that."""
    try:
        entry = ask(url_of(path), lambda filesystem, key: filesystem.info(key))
    except FileNotFoundError:
        return ONLY_IF_NEW
    return {"IfMatch": entry["ETag"]} if "ETag" in entry else {}


def fetch(path: Path, time_ns: int = FETCHED) -> Path:
    """Brings a copy that is not here yet, if the store has it. Processes that share the folder bring it once."""
    if (url := url_of(path)) and not path.exists():
        partial = path.with_name(f".partial-{path.name}")
        with _alone_with(partial), suppress(FileNotFoundError):
            if not path.exists():
                ask(url, lambda filesystem, key: filesystem.get_file(key, str(partial)))
                os.utime(partial, ns=(time_ns, time_ns))
                partial.rename(path)
    return path


@contextmanager
def _alone_with(partial: Path) -> Iterator[None]:
    partial.parent.mkdir(parents=True, exist_ok=True)
    root = Path(*partial.parts[: partial.parts.index(MARK)])
    with (root / f".fetching-{zlib.crc32(bytes(partial)) % 256}").open("a") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        try:
            yield
        finally:
            partial.unlink(missing_ok=True)
            fcntl.flock(lock, fcntl.LOCK_UN)  # a worker that was forked meanwhile has the file open too


def side_by_side(function: Callable[[Path], object], paths: Iterable[Path]) -> None:
    if remote := [path for path in paths if url_of(path)]:
        with ThreadPoolExecutor(8) as pool:
            list(pool.map(function, remote))


def scratch(name: str) -> Path:
    """Returns a private folder for copies, which this machine's processes share by its name.

    It lasts while one of them uses it. What a killed process leaves is removed by the next.
    """
    home = (
        Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser() / "accelerate-template" / socket.gethostname()
    )
    home.mkdir(parents=True, exist_ok=True, mode=0o700)
    if (folder := home / name) not in _in_use:
        _in_use[folder] = (home / f"{name}.lock").open("a")
        fcntl.flock(_in_use[folder], fcntl.LOCK_SH)
        folder.mkdir(exist_ok=True)
        _remove_unused(home)
    return folder


def leave_scratch(folder: Path) -> None:
    if lock := _in_use.pop(folder, None):
        lock.close()
        _remove_unused(folder.parent)


@functools.cache
def own_scratch(_process: int) -> Path:
    atexit.register(leave_scratch, folder := scratch(secrets.token_hex(8)))
    COPIES_OF_URLS.add(str(folder.resolve()))
    return folder


def _remove_unused(home: Path) -> None:
    for file in home.glob("*.lock"):
        with suppress(OSError), file.open() as lock:
            if file.with_suffix("").exists():  # which is made only once it is locked
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                shutil.rmtree(file.with_suffix(""))
                file.unlink()
