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
FORMATS = {".csv": "csv", ".tsv": "csv", ".tab": "csv", ".jsonl": "json", ".ndjson": "json", ".json": "json"}
FORMATS |= {".parquet": "parquet", ".txt": "text", ".text": "text", ".md": "text", ".arrow": "saved"}
FORMATS |= dict.fromkeys([".png", ".jpg", ".jpeg", ".bmp", ".gif", ".webp", ".tif", ".tiff"], "images")
HUB_NAME = re.compile(r"(?P<name>\w[\w.-]*/\w[\w.-]*)(:(?P<subset>[^@]+))?(@(?P<split>.+))?")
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


def find_files(path: str | None) -> list[Path]:
    """The files of a file, a folder or a glob, in a fixed order. None for a Hub name."""
    if not path:
        raise UserError("data.path is not set")
    local = Path(path).expanduser()
    if local.is_file():
        return [local]
    pattern = os.path.join(glob.escape(str(local)), "**") if local.is_dir() else str(local)
    if files := [Path(name) for name in sorted(glob.glob(pattern, recursive=True)) if os.path.isfile(name)]:
        return files
    if HUB_NAME.fullmatch(path) and local.suffix.lower() not in FORMATS and not local.parent.exists():
        return []
    raise UserError(f"{path}: {'the folder is empty' if local.is_dir() else 'no such file or folder'}")


@remembered
def find_data(path: str | None) -> tuple[str, list[Path]]:
    """The format, and the files that have it. Notes that lie beside the data do not count."""
    files = find_files(path)
    if not files:
        return "hub", []
    if len(files) == 1 and files[0].suffix.lower() not in FORMATS:
        with files[0].open("rb") as file:
            if file.read(2) in (b"PK", b"\x1f\x8b", b"\xd0\xcf"):
                raise UserError(f"{path}: unpack an archive first, and save a workbook as CSV")
        return "text", files
    by_format: dict[str, list[Path]] = {}
    for each in files:
        if each.suffix.lower() in FORMATS and each.stem.upper() not in ("README", "LICENSE") or len(files) == 1:
            by_format.setdefault(FORMATS[each.suffix.lower()], []).append(each)
    for kind in ("saved", "images"):
        if kind in by_format:
            return kind, by_format[kind]
    if len(by_format) != 1:
        found = " and ".join(by_format) or "no known kind of"
        raise UserError(f"{path} holds {found} files: name the ones to use, as in '{Path(str(path), '*.csv')}'")
    return by_format.popitem()


@contextmanager
def reading(path: str | Path | None) -> Iterator[None]:
    """Turns whatever a reader raises into one line that names the data."""
    try:
        yield
    except UserError:
        raise
    except Exception as error:
        cause = error.__cause__ or error
        raise UserError(f"cannot read {path}: {(str(cause) or type(cause).__name__).splitlines()[0]}") from error
