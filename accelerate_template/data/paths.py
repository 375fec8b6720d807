"""What the `data:` section names: the files of a path, and their checksum."""

import glob
import hashlib
import importlib
import itertools
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from types import ModuleType

from ..console import note
from ..errors import UserError
from ..files import digest, sha256_of, shared_mode
from ..project import is_run
from ..remote import as_url, local_path, name_of, url_of
from .cache import cached_lookup, cached_until_touched
from .remote_files import RemoteFiles, borrowed, fetched, is_web_address, list_remote, stat_of

NOT_DATA = re.compile(r"(?i)(readme|license)(\.\w+)?|thumbs\.db|desktop\.ini|~\$.*")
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
HUB_NAME = re.compile(r"(?P<name>\w[\w.-]*/\w[\w.-]*)(:(?P<subset>[^@#]+))?(@(?P<split>[^#]+))?(#(?P<revision>.+))?")
MOST_PIECES = 1_000_000
HAS_READERS = (Path(__file__).parents[1] / "readers").is_dir()  # a blank project has none


def unpacked_name(file: Path) -> Path:
    return file.with_suffix("") if file.suffix.lower() in COMPRESSED else file


def format_of(file: Path) -> str | None:
    return FORMATS.get(unpacked_name(file).suffix.lower())


def is_hub_name(path: str) -> bool:
    return (
        HAS_READERS and bool(HUB_NAME.fullmatch(path)) and not format_of(Path(path)) and not Path(path).parent.exists()
    )


class Selection(str):
    """A path that stands for only some of its files."""

    files: tuple[Path, ...]

    @classmethod
    def of(cls, path: str, files: Iterable[Path]) -> "Selection":
        selection = cls(path)
        selection.files = tuple(files)
        return selection

    def __str__(self) -> str:
        return self

    def __hash__(self) -> int:
        return hash((self[:], self.files))

    def __eq__(self, other: object) -> bool:
        return super().__eq__(other) is True and self.files == getattr(other, "files", None)


def find_files(path: str | None) -> Sequence[Path]:
    """Returns the files of a file, a folder or a glob, in a fixed order. A name on the Hub has none.

    Those of a URL are fetched when they are taken out. `Shards` fetches each only as it reads it.
    """
    files = list_files(path)
    return RemoteFiles(files) if files and url_of(files[0]) else files


@cached_lookup
def list_files(path: str | None) -> list[Path]:
    """Is `find_files`, but fetches nothing."""
    if not path:
        raise UserError("data.path is not set")
    if isinstance(path, Selection):
        return list(path.files)
    if url := as_url(path):
        return list_remote(url)
    local = local_path(path)
    if local.is_file():
        return [local]
    found = _names_under(str(local), []) if local.is_dir() else glob.glob(str(local), recursive=True)
    names = _without_aliases(sorted(filter(os.path.isfile, found)))
    folders = {parent for folder in set(map(os.path.dirname, names)) for parent in Path(folder, "_").parents}
    runs = [folder for folder in folders - {local, *local.parents} if is_run(folder)]
    if files := [file for file in map(Path, names) if not any(map(file.is_relative_to, runs))]:
        return files
    if is_hub_name(path):
        return []
    raise UserError(f"{path}: {'the folder is empty' if local.is_dir() else 'no such file or folder'}")


def _without_aliases(names: list[str]) -> list[str]:
    """A folder that is also reached through a link, as data/v1 by data/latest, counts once."""
    folders = sorted(set(map(os.path.dirname, names)), key=lambda folder: (os.path.islink(folder), folder))
    first_names: dict[str, str] = {}
    aliases = {folder for folder in folders if first_names.setdefault(os.path.realpath(folder), folder) != folder}
    if alias := min(aliases, default=None):
        note(f"{alias} is the same folder as {first_names[os.path.realpath(alias)]}, so its files are read once")
    return [name for name in names if os.path.dirname(name) not in aliases]


def _names_under(folder: str, above: list[Path]) -> Iterator[str]:
    """Is the glob `**`, which would go round and round through a link that leads back up."""
    real = Path(folder).resolve()
    if not any(parent.is_relative_to(real) for parent in above):
        for name in glob.glob(os.path.join(glob.escape(folder), "*")):
            yield from _names_under(name, [*above, real]) if os.path.isdir(name) else [name]


def files_if_any(path: str | None) -> list[Path]:
    """A task's own path need not name any."""
    with suppress(UserError):
        return [] if is_web_address(path) else list_files(path)
    return []


def mode_of_data(*paths: str | None) -> int:
    return shared_mode(file for path in paths for file in files_if_any(path) if not url_of(file))


def shares_rows(path: str | None, other: str | None) -> bool:
    """Tells whether one path may be the other with some changes: by its name, its lines, or its whole files."""
    if path == other:
        return True
    theirs = set(itertools.islice(_pieces(path), MOST_PIECES))
    ours = list(itertools.islice(_pieces(other), MOST_PIECES))
    return len(theirs.intersection(ours)) > min(len(theirs), len(ours)) / 20


def _pieces(path: str | None) -> Iterator[int]:
    for file in files_if_any(path):
        with borrowed(file) as copy, copy.open("rb") as content:
            if file == unpacked_name(file) and format_of(file) in ("csv", "json", "text"):
                yield from (hash(line.strip()) for line in itertools.islice(content, 1, None) if line.strip())
            else:
                yield hash(content.read(1 << 20))


def data_checksum(path: str | None, is_streamed: bool = False) -> str:
    """Returns a checksum of a path's content. It is empty if the path names no files, as a task's own may not."""
    if is_web_address(path):
        return ""
    with suppress(UserError):
        if found := list_files(path):
            files = [file for file in found if not NOT_DATA.fullmatch(file.name) and file.suffix != ".log"]
            return files_checksum(tuple(files or found), is_streamed)
        return hub_reader().fingerprint(path, is_streamed)
    return ""


def hub_reader() -> ModuleType:
    """Is the one import against the library's order, as only the reader of a Hub dataset can give its checksum."""
    return importlib.import_module("..readers.hub", __package__)


@cached_lookup
def files_checksum(files: tuple[Path, ...], is_streamed: bool) -> str:
    """A stream's files are not read for this: their sizes and first bytes stand in. In a bucket, their versions do."""
    if url_of(files[0]) and is_streamed:
        return digest([stat_of(name_of(file)) for file in files])
    fetched(files)

    def read() -> str:
        root, total = os.path.commonpath([file.absolute().parent for file in files]), hashlib.sha256()
        for file in files:
            content = _file_checksum(file, is_streamed)
            total.update(f"{os.path.relpath(file.parent, root)}/{file.stat().st_size}/{content}".encode())
        return total.hexdigest()[:32]

    return cached_until_touched(files, "streamed" if is_streamed else "whole", read)


def _file_checksum(file: Path, is_streamed: bool) -> str:
    try:
        if not is_streamed:
            return sha256_of(file)
        with file.open("rb") as content:
            return hashlib.sha256(content.read(1 << 16)).hexdigest()
    except OSError as error:
        raise UserError(f"cannot read {file}: {error.strerror}") from None
