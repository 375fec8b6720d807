"""Data at a URL: its files are listed first, and fetched only when they are read."""

import os
import re
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from ..errors import UserError
from ..files import atomic_write
from ..remote import FETCHED, Stat, as_url, ask, fetch, listing, local_path, own_scratch, side_by_side, url_of
from .cache import cache_entry, cached_lookup, writing_privately

_stats: dict[Path, Stat] = {}  # as last listed


def is_web_address(name: object) -> bool:
    """Such a URL cannot be listed, and may be anything to a task, so it is opened only if the task asks."""
    return str(name).startswith(("http://", "https://"))


def data_path(name: str) -> Path:
    """Returns the path that a name is, or for a URL that of its copy in the cache."""
    if not as_url(name):
        return local_path(name)
    with writing_privately():
        (root := cache_entry("remote")).mkdir(exist_ok=True)
    return local_path(name, root)


def list_remote(url: str) -> list[Path]:
    """Takes a file, a folder or a glob. Returns the paths of the copies, which may not be here yet."""
    from fsspec.utils import glob_translate

    if is_web_address(url):
        return [_download(url)]
    fixed, pattern = re.fullmatch(r"(.*?)(/[^/]*[*?[].*)?", url).groups()  # type: ignore[union-attr]
    folder, matches = data_path(fixed), re.compile(glob_translate(pattern or "**")).match
    files = {path: stat for path, stat in listing(folder).items() if stat}
    names = {path: str(path)[len(str(folder)) :] for path in files}
    found = sorted((path for path, name in names.items() if matches(name) and "/." not in name or not name), key=str)
    if not found:
        raise UserError(f"{url}: no such bucket, file or folder")
    for path in found:
        _stats[path] = files[path]
        with suppress(FileNotFoundError):
            if path.stat().st_mtime_ns != _time_of(path):  # it is of another version
                path.unlink()
    return found


def _download(url: str) -> Path:
    with writing_privately():
        file = cache_entry(["download", url]) / (os.path.basename(url.partition("?")[0]) or "data")
        file.parent.mkdir(exist_ok=True)
    if not file.exists():
        try:
            with atomic_write(file) as partial:
                ask(url, lambda filesystem, key: filesystem.get_file(key, str(partial)))
        except FileNotFoundError:
            raise UserError(f"{url}: no such file") from None
    return file


def stat_of(url: str) -> Stat | None:
    """Lists a folder once for all its files."""
    path = data_path(url)
    return _stats.get(path) or _listed(path.parent).get(path)


@cached_lookup
def _listed(folder: Path) -> dict[Path, Stat | None]:
    return listing(folder, recursive=False)


def _time_of(path: Path) -> int:
    """A copy has its version as its time."""
    return FETCHED * (_stats[path].version % 2**30)


def fetched(files: Sequence[Path]) -> list[Path]:
    def bring(file: Path) -> None:
        if not fetch(file, _time_of(file) if file in _stats else FETCHED).exists():
            raise UserError(f"{file} is missing")

    side_by_side(bring, files)
    return list(files)


class RemoteFiles(Sequence[Path]):
    """What `find_files` gives for a URL. Taking a file out of it fetches that one, and going through it fetches all."""

    def __init__(self, paths: list[Path]) -> None:
        self.paths = paths

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, index: Any) -> Any:
        return RemoteFiles(self.paths[index]) if isinstance(index, slice) else fetched([self.paths[index]])[0]

    def __iter__(self) -> Iterator[Path]:
        return iter(fetched(self.paths))

    def __add__(self, other: Sequence[Path]) -> "RemoteFiles":
        return RemoteFiles([*self.paths, *getattr(other, "paths", other)])


@contextmanager
def borrowed(shard: Any) -> Iterator[Any]:
    """Fetches a copy for as long as it is read, unless the cache has it. Any other shard stays as it is."""
    if not (isinstance(shard, Path) and (url := url_of(shard))) or shard.exists():
        yield shard
        return
    with tempfile.TemporaryDirectory(dir=own_scratch(os.getpid())) as root:
        if not (copy := fetch(local_path(url, Path(root)))).exists():
            raise UserError(f"the shard {url} is missing")
        yield copy
