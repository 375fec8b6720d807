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
from ..utils.errors import cause_of

T = TypeVar("T")
SUFFIXES = {
    "saved": ".arrow",
    "images": ".png .jpg .jpeg .jpe .jfif .avif .bmp .gif .webp .tif .tiff .pgm .ppm",
    "csv": ".csv .tsv .tab",
    "json": ".jsonl .ndjson .json",
    "parquet": ".parquet",
    "text": ".txt .text .md",
    "workbook": ".xlsx .xlsm .xls .ods",
}
FORMATS = {suffix: kind for kind, suffixes in SUFFIXES.items() for suffix in suffixes.split()}
COMPRESSED = (".gz", ".bz2", ".xz", ".zst")
NOT_DATA = re.compile(r"(?i)(readme|license)(\.\w+)?|thumbs\.db|desktop\.ini|~\$.*")
HUB_NAME = re.compile(r"(?P<name>\w[\w.-]*/\w[\w.-]*)(:(?P<subset>[^@#]+))?(@(?P<split>[^#]+))?(#(?P<revision>.+))?")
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
    """The files of a file, a folder or a glob, in a fixed order, without run folders. None for a Hub name."""
    if not path:
        raise UserError("data.path is not set")
    local = Path(path).expanduser()
    if local.is_file():
        return [local]
    pattern = os.path.join(glob.escape(str(local)), "**") if local.is_dir() else str(local)
    names = [name for name in sorted(glob.glob(pattern, recursive=True)) if os.path.isfile(name)]
    folders = {parent for folder in set(map(os.path.dirname, names)) for parent in Path(folder, "_").parents}
    runs = [each for each in folders - {local, *local.parents} if is_run(each)]
    if files := [file for file in map(Path, names) if not any(map(file.is_relative_to, runs))]:
        return files
    if HUB_NAME.fullmatch(path) and not format_of(local) and not local.parent.exists():
        return []
    raise UserError(f"{path}: {'the folder is empty' if local.is_dir() else 'no such file or folder'}")


def is_run(folder: Path) -> bool:
    return os.path.exists(folder / "task.json") and os.path.exists(folder / "config.yaml")


def unpacked_name(file: Path) -> Path:
    return file.with_suffix("") if file.suffix.lower() in COMPRESSED else file


def format_of(file: Path) -> str | None:
    return FORMATS.get(unpacked_name(file).suffix.lower())


@remembered
def find_data(path: str | None) -> tuple[str, list[Path]]:
    """The format, and the files that have it. Notes and packed copies that lie beside the data do not count."""
    files = find_files(path)
    if len(files) < 2:
        return (format_of(files[0]) or "text", files) if files else ("hub", [])
    by_format: dict[str, list[Path]] = {}
    for file in files:
        is_copy = unpacked_name(file) != file and unpacked_name(file).exists()
        if (kind := format_of(file)) and not is_copy and not NOT_DATA.fullmatch(file.name):
            by_format.setdefault(kind, []).append(file)
    kinds = [kind for kind in SUFFIXES if kind in by_format]
    if not kinds or (kinds[0] not in ("saved", "images") and len(by_format.keys() - {"workbook"}) > 1):
        found = " and ".join(kinds) or "no known kind of"
        raise UserError(f"{path} holds {found} files: name the ones to use, as in '{Path(str(path), '*.csv')}'")
    return kinds[0], by_format[kinds[0]]


def other_files(path: str | None) -> list[Path]:
    """Those beside the data of `find_data`, which only the user's task may read."""
    data = set(find_data(path)[1])
    return [file for file in find_files(path) if file not in data and not NOT_DATA.fullmatch(file.name)]


@contextmanager
def reading(path: str | Path | None) -> Iterator[None]:
    """Turns whatever a reader raises into one line that names the data."""
    try:
        yield
    except UserError:
        raise
    except Exception as error:
        raise UserError(f"cannot read {path}: {cause_of(error.__cause__ or error)}") from error
