"""Tells whether the data has changed."""

import hashlib
import os
from pathlib import Path

from ..config.schema import Data
from ..utils import UserError
from .cache import cached, digest
from .files import find_data, find_files, reading, remembered


def fingerprint(path: str | None, streaming: bool = False) -> str:
    """Changes when the content does. A stream is not read for this: its files' sizes and first bytes stand in."""
    return _fingerprint(path, streaming)


@remembered
def _fingerprint(path: str | None, streaming: bool) -> str:
    files = find_data(path)[1]
    # readers: begin
    if not files and not streaming:
        from .sources import load_rows

        return load_rows(path)._fingerprint
    # readers: end
    if not files:
        return str(path)
    root = os.path.commonpath([file.absolute().parent for file in files])

    def read(_: Path) -> str:
        total = hashlib.sha256()
        for file in files:
            with file.open("rb") as content:
                own = hashlib.sha256(content.read(1 << 16)) if streaming else hashlib.file_digest(content, "sha256")
            total.update(f"{os.path.relpath(file.parent, root)}/{file.stat().st_size}/{own.hexdigest()}".encode())
        return total.hexdigest()[:32]

    stamps = [(os.path.abspath(file), (s := file.stat()).st_size, s.st_mtime_ns, s.st_ctime_ns) for file in files]
    with reading(path):
        return cached([digest(stamps), streaming], read)[1]


def fingerprints_of(data: Data) -> dict[str, str]:
    paths = {"data.path": data.path, "data.val_path": data.val_path}
    prints = {}
    for key, path in paths.items():
        try:
            prints[key] = fingerprint(path, data.streaming and key == "data.path") if path else ""
        except UserError:  # a format that only the user's task can read, or a name that it alone understands
            prints[key] = _raw_fingerprint(str(path))
    return prints


def _raw_fingerprint(path: str) -> str:
    try:
        files = find_files(path)
    except UserError:
        return ""
    digests = []
    for file in files:
        with file.open("rb") as content:
            digests.append(hashlib.file_digest(content, "sha256").hexdigest())
    return digest(digests)
