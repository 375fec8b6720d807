"""Files that are whole or absent, and text in the encodings that people use."""

import hashlib
import json
import math
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import chardet

ENCODINGS = ["ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"]
ENCODING_SAMPLE = 1 << 25  # bytes


def sync(path: Path) -> None:
    """Waits until a file, or a folder's list of names, is on the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@contextmanager
def replacing(path: Path, must_be_new: bool = False) -> Iterator[Path]:
    """Yields a temporary name to write to, which becomes `path` only when it is complete."""
    partial = path.with_name(f".partial-{os.getpid()}-{path.name}")
    try:
        yield partial
        sync(partial)
        if must_be_new:
            path.touch(exist_ok=False)
        partial.replace(path)
        sync(path.parent)
    finally:
        partial.unlink(missing_ok=True)


def sha256_of(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def write_text(path: Path, text: str) -> None:
    with replacing(path) as partial:
        partial.write_text(text, encoding="utf-8", errors="backslashreplace")


def strict_json(value: Any, **options: Any) -> str:
    """JSON in which a number that is not finite is null."""

    def finite(item: Any) -> Any:
        if isinstance(item, dict):
            return {key: finite(each) for key, each in item.items()}
        return None if isinstance(item, float) and not math.isfinite(item) else item

    return json.dumps(finite(value), **options)


def encoding_of(sample: bytes) -> str:
    """UTF-8, UTF-16, UTF-32 or Windows-1252, by the first `ENCODING_SAMPLE` bytes of a file."""
    sample = re.sub(rb"\A[A-Za-z]{2,}", b"", sample)  # or a header such as BMI would pass for a picture's signature
    found = chardet.detect(sample, max_bytes=ENCODING_SAMPLE, include_encodings=ENCODINGS, compat_names=False)
    return "utf-8" if found["encoding"] in (None, "ascii") else str(found["encoding"])
