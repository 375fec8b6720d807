"""What is worked out about data only once: within a launch, or on the disk until its files change."""

import functools
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path
from typing import Any, TypeVar

from ..console import note
from ..files import digest, write_text

T = TypeVar("T")
_results: ContextVar[dict[Any, Any]] = ContextVar("results")


@contextmanager
def caching_lookups() -> Iterator[None]:
    """In this block, such as a launch, a function under `cached_lookup` runs once for the same arguments."""
    token = _results.set({})
    try:
        yield
    finally:
        _results.reset(token)


def cached_lookup(function: Callable[..., T]) -> Callable[..., T]:
    @functools.wraps(function)
    def cached(*arguments: object) -> T:
        results = _results.get({})
        if (function, arguments) not in results:
            results[function, arguments] = function(*arguments)
        return results[function, arguments]

    return cached


note_once = cached_lookup(note)


def cache_root() -> Path:
    """Is beside the cache of Hugging Face's libraries, which people have already put where there is room."""
    home = os.environ.get("HF_HOME") or Path(os.environ.get("XDG_CACHE_HOME", "~/.cache"), "huggingface")
    return Path(os.environ.get("HF_DATASETS_CACHE") or Path(home, "datasets")).expanduser() / "prepared"


def describe_cache() -> str:
    size = 0
    for folder, _, names in os.walk(cache_root()):
        with suppress(OSError):  # another run is at work there
            size += sum(os.path.getsize(os.path.join(folder, name)) for name in names)
    return f"{size / 1e6:,.1f} MB in {cache_root()}" if size > 1e5 else ""


def cached_until_touched(files: Sequence[Path], kind: str, read: Callable[[], str]) -> str:
    """Keeps a checksum in the cache, under the files' names, sizes and times."""
    stats = [(os.path.abspath(file), file.stat()) for file in files]
    stamps = [(name, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns) for name, stat in stats]
    kept = cache_entry([stamps, kind]).with_suffix(".sum")
    if os.path.exists(kept):
        return kept.read_text()
    found = read()
    with suppress(OSError), writing_privately():  # or the next launch reads them again
        write_text(kept, found)
    return found


def cache_entry(key: object) -> Path:
    """Returns a place in the cache. It is one user's, as nobody else can read it."""
    return cache_root() / digest([os.getuid(), key])


@contextmanager
def writing_privately() -> Iterator[None]:
    """What is made in the cache in this block is for its owner alone, since the data may be."""
    cache_root().mkdir(parents=True, exist_ok=True)
    umask = os.umask(0o077)
    try:
        yield
    finally:
        os.umask(umask)
