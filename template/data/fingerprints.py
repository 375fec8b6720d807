"""Tells whether the data has changed."""

import hashlib
import os
from contextlib import suppress
from pathlib import Path

from ..config.schema import Data
from ..utils import UserError
from .cache import cached, digest
from .files import find_data, find_files, other_files, reading, remembered

OTHERS = " (other files)"  # after a key, for what lies beside the files that our readers know


def fingerprint(path: str | None, streaming: bool = False) -> str:
    """Changes when the content does. A stream is not read for this: its files' sizes and first bytes stand in."""
    files = find_data(path)[1]
    # readers: begin
    if not files and not streaming:
        from .hub import open_dataset

        rows = open_dataset(path, False)
        parts = [_of_files((Path(each["filename"]),), False) for each in rows.cache_files]
        return digest([parts, str(rows.split), len(rows)])
    # readers: end
    return _of_files(tuple(files), streaming) if files else str(path)


@remembered
def _of_files(files: tuple[Path, ...], streaming: bool) -> str:
    root = os.path.commonpath([file.absolute().parent for file in files])

    def read(_: Path) -> str:
        total = hashlib.sha256()
        for file in files:
            own = _checksum(file, 1 << 16 if streaming else None)
            total.update(f"{os.path.relpath(file.parent, root)}/{file.stat().st_size}/{own}".encode())
        return total.hexdigest()[:32]

    stamps = [(os.path.abspath(file), (s := file.stat()).st_size, s.st_mtime_ns, s.st_ctime_ns) for file in files]
    return cached([digest(stamps), streaming], read)[1]


def _checksum(file: Path, first_bytes: int | None = None) -> str:
    with reading(file), file.open("rb") as content:
        found = hashlib.sha256(content.read(first_bytes)) if first_bytes else hashlib.file_digest(content, "sha256")
    return found.hexdigest()


def fingerprints_of(data: Data) -> dict[str, str]:
    prints = {}
    for key, path in {"data.path": data.path, "data.val_path": data.val_path}.items():
        prints[key] = prints[key + OTHERS] = ""
        if not path:
            continue
        streaming = data.streaming and key == "data.path"
        try:
            prints[key] = fingerprint(path, streaming)
            if others := [file for file in other_files(path) if file.suffix != ".log"]:  # a sweep's logs
                prints[key + OTHERS] = _of_files(tuple(others), streaming)
            # compat: begin
            if not find_data(path)[1] and not streaming:  # release 0.1 took the Hub's commit, not the content
                from .hub import open_dataset

                prints[f"{key} (0.1)"] = open_dataset(path, False)._fingerprint
            # compat: end
        except UserError:  # a format that only the user's task can read, or a name that it alone understands
            with suppress(UserError):
                prints[key] = digest(list(map(_checksum, files))) if (files := find_files(path)) else ""
    return prints


def has_changed(key: str, before: dict[str, str], now: dict[str, str]) -> bool:
    same = [now[key]]
    # compat: begin
    same += [now.get(f"{key} (0.1)", now[key])]
    # compat: end
    return before[key] not in same or before.get(key + OTHERS, now[key + OTHERS]) != now[key + OTHERS]
