"""Finds the files that a path names."""

import functools
import glob
import os
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import Any, TypeVar

from ..utils import UserError

T = TypeVar("T")
NOT_DATA = re.compile(r"(?i)(readme|license)(\.\w+)?|thumbs\.db|desktop\.ini|~\$.*")
_remembered: ContextVar[dict[Any, Any]] = ContextVar("remembered")


@contextmanager
def looking_once() -> Iterator[None]:
    """In this block, such as a launch, the data is listed and fingerprinted only once."""
    token = _remembered.set({})
    try:
        yield
    finally:
        _remembered.reset(token)


def remembered(look: Callable[..., T]) -> Callable[..., T]:
    @functools.wraps(look)
    def look_once(*arguments: Any) -> T:
        known = _remembered.get({})
        if (look, arguments) not in known:
            known[look, arguments] = look(*arguments)
        return known[look, arguments]

    return look_once


@remembered
def find_files(path: str | None) -> list[Path]:
    """The files of a file, a folder or a glob, in a fixed order, without run folders."""
    if not path:
        raise UserError("data.path is not set")
    local = Path(path).expanduser()
    if local.is_file():
        return [local]
    found = _names_under(str(local), []) if local.is_dir() else glob.glob(str(local), recursive=True)
    names = sorted(filter(os.path.isfile, found))
    folders = {parent for folder in set(map(os.path.dirname, names)) for parent in Path(folder, "_").parents}
    runs = [each for each in folders - {local, *local.parents} if is_run(each)]
    if files := [file for file in map(Path, names) if not any(map(file.is_relative_to, runs))]:
        return files
    # readers: begin
    from .formats import is_hub_name

    if is_hub_name(path):
        return []
    # readers: end
    raise UserError(f"{path}: {'the folder is empty' if local.is_dir() else 'no such file or folder'}")


def _names_under(folder: str, above: list[Path]) -> Iterator[str]:
    """As the glob `**`, which would go round and round through a link that leads back up."""
    real = Path(folder).resolve()
    if not any(each.is_relative_to(real) for each in above):
        for name in glob.glob(os.path.join(glob.escape(folder), "*")):
            yield from _names_under(name, [*above, real]) if os.path.isdir(name) else [name]


def is_run(folder: Path) -> bool:
    return os.path.exists(folder / "task.json") and os.path.exists(folder / "config.yaml")


def cache_root() -> Path:
    """Beside the cache of Hugging Face's libraries, which people have already put where there is room."""
    home = os.environ.get("HF_HOME") or Path(os.environ.get("XDG_CACHE_HOME", "~/.cache"), "huggingface")
    return Path(os.environ.get("HF_DATASETS_CACHE") or Path(home, "datasets")).expanduser() / "prepared"
