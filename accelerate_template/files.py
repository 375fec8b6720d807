"""Writes files that are whole or absent, and text that other programs read as it was meant."""

import csv
import hashlib
import json
import math
import os
import re
import stat
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from .errors import UserError

FORMULA = re.compile(r"\s*[=+\-@]|[\t\r]")
NUMBER = re.compile(r"[-+]?[\d.,]*([eE][-+]?\d+)?%?")


def fsync(path: Path) -> None:
    """Waits until a file, or a folder's list of names, is on the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@contextmanager
def atomic_write(path: Path, must_be_new: bool = False) -> Iterator[Path]:
    """Yields a temporary name to write to, which becomes `path` only when the file is complete."""
    partial = path.with_name(f".partial-{os.getpid()}-{path.name}")
    try:
        yield partial
        fsync(partial)
        if must_be_new:
            path.touch(exist_ok=False)
        partial.replace(path)
        fsync(path.parent)
    finally:
        partial.unlink(missing_ok=True)


def write_text(path: Path, text: str) -> None:
    with atomic_write(path) as partial:
        partial.write_text(text, encoding="utf-8", errors="backslashreplace")


def write_rows(output: Path, rows: Iterable[Iterable[object]]) -> None:
    """Writes CSV, or TSV if the name ends so. A cell that a spreadsheet would run gets an apostrophe in front.

    RAW_CELLS=1 in the environment leaves the cells as they are, for a program to read.
    """
    suffix = output.suffix.lower()
    if suffix in (".json", ".jsonl", ".parquet", ".xlsx", ".xls"):
        raise UserError(f"rows are written as .csv or .tsv, not {output.suffix}")
    escape = str if os.environ.get("RAW_CELLS") == "1" else _escape_formula
    with output.open("w", newline="", encoding="utf-8") as file:
        writer = csv.writer(file, delimiter="\t" if suffix == ".tsv" else ",")
        writer.writerows([escape(str(cell)) for cell in row] for row in rows)


def _escape_formula(cell: str) -> str:
    return f"'{cell}" if FORMULA.match(cell) and not NUMBER.fullmatch(cell) else cell


def strict_json(value: object, **options: Any) -> str:
    """Returns JSON in which a number that is not finite is null."""

    def finite(item: object) -> object:
        if isinstance(item, dict):
            return {key: finite(inner) for key, inner in item.items()}
        if isinstance(item, list):
            return list(map(finite, item))
        return None if isinstance(item, float) and not math.isfinite(item) else item

    return json.dumps(finite(value), **options)


def sha256_of(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def digest(value: object) -> str:
    """Returns a checksum of anything that JSON can hold."""
    return hashlib.sha256(json.dumps(value, sort_keys=True, default=str).encode()).hexdigest()[:32]


@contextmanager
def writing(option: str, path: Path) -> Iterator[None]:
    """Names the option if its file cannot be written."""
    try:
        yield
    except OSError as error:
        if error.filename and ".partial-" not in str(error.filename) and str(error.filename) != str(path):
            raise  # of another file, such as the task's own
        raise UserError(f"{option}: cannot write {path}: {error.strerror}") from None


def shared_mode(sources: Iterable[Path]) -> int:
    """Returns the mode bits that a copy may have: none for a group, or for others, that cannot read every source."""
    mode = 0o777
    for source in map(os.stat, sources):
        mode &= (0o777 if source.st_mode & stat.S_IRGRP else 0o707) & (
            0o777 if source.st_mode & stat.S_IROTH else 0o770
        )
    return mode
