"""Tells whether the data's files have changed."""

import hashlib
import os
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path

from ..config.schema import Data
from ..utils import UserError
from ..utils.files import sha256_of, write_text
from .checksums import digest
from .files import NOT_DATA, cache_root, find_files, remembered


def fingerprints_of(data: Data) -> dict[str, str]:
    """Empty for a path that names no files, which may mean something to the user's task."""
    prints = {}
    for key, path in {"data.path": data.path, "data.val_path": data.val_path}.items():
        is_streamed, prints[key] = data.streaming and key == "data.path", ""
        with suppress(UserError):
            found = find_files(path)
            files = [file for file in found if not NOT_DATA.fullmatch(file.name) and file.suffix != ".log"] or found
            prints[key] = of_files(tuple(files), is_streamed) if files else ""
            # readers: begin
            if not files:
                from .hub import fingerprint

                prints[key] = fingerprint(path, is_streamed)
            # readers: end
            # compat: begin
            prints[f"{key} (0.1)"] = _as_released(str(path), is_streamed)
            # compat: end
    return prints


def has_changed(key: str, before: dict[str, str], now: dict[str, str]) -> bool:
    # compat: begin
    if (released := f"{key} (0.1)") not in before and before[key] == now.get(released):
        return False
    # compat: end
    return before[key] != now[key]


@remembered
def of_files(files: tuple[Path, ...], is_streamed: bool) -> str:
    """A stream's files are not read for this: their sizes and first bytes stand in."""

    def read() -> str:
        root, total = os.path.commonpath([file.absolute().parent for file in files]), hashlib.sha256()
        for file in files:
            own = _checksum(file, is_streamed)
            total.update(f"{os.path.relpath(file.parent, root)}/{file.stat().st_size}/{own}".encode())
        return total.hexdigest()[:32]

    return _once_until_touched(files, "streamed" if is_streamed else "whole", read)


def _once_until_touched(files: Sequence[Path], kind: str, read: Callable[[], str]) -> str:
    stamps = [(os.path.abspath(file), (s := file.stat()).st_size, s.st_mtime_ns, s.st_ctime_ns) for file in files]
    kept = cache_root() / f"{digest([stamps, kind])}.sum"
    if os.path.exists(kept):
        return kept.read_text()
    found = read()
    with suppress(OSError):  # then the next launch reads them again
        kept.parent.mkdir(parents=True, exist_ok=True)
        write_text(kept, found)
    return found


def _checksum(file: Path, is_streamed: bool) -> str:
    try:
        if not is_streamed:
            return sha256_of(file)
        with file.open("rb") as content:
            return hashlib.sha256(content.read(1 << 16)).hexdigest()
    except OSError as error:
        raise UserError(f"cannot read {file}: {error.strerror}") from None


# compat: begin
def _as_released(path: str, is_streamed: bool) -> str:
    """Release 0.1 took only the files of one known format, and of the Hub the commit rather than the content."""
    from .formats import find_data
    from .hub import fingerprint, open_dataset

    try:
        is_fetched = not find_data(path)[1] and not is_streamed
    except UserError:
        files = find_files(path)
        return _once_until_touched(files, "0.1", lambda: digest([sha256_of(file) for file in files]))
    return open_dataset(path, False)._fingerprint if is_fetched else fingerprint(path, is_streamed)


# compat: end
