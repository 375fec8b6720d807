"""What the `data:` section names: the files of a path, their checksum, and which rows of them each split gets."""

import functools
import glob
import hashlib
import importlib
import os
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path
from types import ModuleType
from typing import Any, TypeVar

import numpy as np

from ..config.schema import Config
from ..errors import UserError
from ..files import digest, sha256_of, write_text
from ..log.console import note
from .seeds import Seed, derive_seed

T = TypeVar("T")
NOT_DATA = re.compile(r"(?i)(readme|license)(\.\w+)?|thumbs\.db|desktop\.ini|~\$.*")
_results: ContextVar[dict[Any, Any]] = ContextVar("results")


@contextmanager
def caching_lookups() -> Iterator[None]:
    """In this block, such as a launch, a function under `cached_lookup` runs once for the same arguments."""
    token = _results.set({})
    try:
        yield
    finally:
        _results.reset(token)


def cached_lookup(function: Callable[..., T]) -> Callable[..., T]:
    @functools.wraps(function)
    def cached(*arguments: object) -> T:
        results = _results.get({})
        if (function, arguments) not in results:
            results[function, arguments] = function(*arguments)
        return results[function, arguments]

    return cached


note_once = cached_lookup(note)


def optional_reader(name: str) -> ModuleType | None:
    """Returns a module of readers/, which a blank project does not have."""
    package = __name__.partition(".")[0]
    has_readers = (Path(__file__).parents[1] / "readers" / f"{name}.py").exists()
    return importlib.import_module(f"{package}.readers.{name}") if has_readers else None


@cached_lookup
def find_files(path: str | None) -> list[Path]:
    """Returns the files of a file, a folder or a glob, in a fixed order. A name on the Hub has none."""
    if not path:
        raise UserError("data.path is not set")
    local = Path(path).expanduser()
    if local.is_file():
        return [local]
    found = _names_under(str(local), []) if local.is_dir() else glob.glob(str(local), recursive=True)
    names = _without_aliases(sorted(filter(os.path.isfile, found)))
    folders = {parent for folder in set(map(os.path.dirname, names)) for parent in Path(folder, "_").parents}
    runs = [folder for folder in folders - {local, *local.parents} if is_run(folder)]
    if files := [file for file in map(Path, names) if not any(map(file.is_relative_to, runs))]:
        return files
    if (formats := optional_reader("formats")) and formats.is_hub_name(path):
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


def is_run(folder: Path) -> bool:
    return os.path.exists(folder / "task.json") and os.path.exists(folder / "config.yaml")


def cache_root() -> Path:
    """Is beside the cache of Hugging Face's libraries, which people have already put where there is room."""
    home = os.environ.get("HF_HOME") or Path(os.environ.get("XDG_CACHE_HOME", "~/.cache"), "huggingface")
    return Path(os.environ.get("HF_DATASETS_CACHE") or Path(home, "datasets")).expanduser() / "prepared"


def data_checksum(path: str | None, is_streamed: bool = False) -> str:
    """Returns a checksum of a path's content. It is empty if the path names no files, as a task's own may not."""
    with suppress(UserError):
        if found := find_files(path):
            files = [file for file in found if not NOT_DATA.fullmatch(file.name) and file.suffix != ".log"]
            return files_checksum(tuple(files or found), is_streamed)
        if hub := optional_reader("hub"):
            return hub.fingerprint(path, is_streamed)
    return ""


@cached_lookup
def files_checksum(files: tuple[Path, ...], is_streamed: bool) -> str:
    """A stream's files are not read for this: their sizes and first bytes stand in."""

    def read() -> str:
        root, total = os.path.commonpath([file.absolute().parent for file in files]), hashlib.sha256()
        for file in files:
            content = _file_checksum(file, is_streamed)
            total.update(f"{os.path.relpath(file.parent, root)}/{file.stat().st_size}/{content}".encode())
        return total.hexdigest()[:32]

    return cached_until_touched(files, "streamed" if is_streamed else "whole", read)


def cached_until_touched(files: Sequence[Path], kind: str, read: Callable[[], str]) -> str:
    """Keeps a checksum in the cache, under the files' names, sizes and times."""
    stats = [(os.path.abspath(file), file.stat()) for file in files]
    stamps = [(name, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns) for name, stat in stats]
    kept = cache_root() / f"{digest([stamps, kind])}.sum"
    if os.path.exists(kept):
        return kept.read_text()
    found = read()
    with suppress(OSError):  # then the next launch reads them again
        kept.parent.mkdir(parents=True, exist_ok=True)
        write_text(kept, found)
    return found


def _file_checksum(file: Path, is_streamed: bool) -> str:
    try:
        if not is_streamed:
            return sha256_of(file)
        with file.open("rb") as content:
            return hashlib.sha256(content.read(1 << 16)).hexdigest()
    except OSError as error:
        raise UserError(f"cannot read {file}: {error.strerror}") from None


def split_source(config: Config, split: str) -> str | None:
    """Returns the path of the split "train", "val" or "test"."""
    data = config.data
    if split not in ("train", "val", "test"):
        raise UserError(f"this task has the splits train, val and test, but no {split}")
    if split == "test" and not data.test_path:
        raise UserError("the split test needs data.test_path")
    own = {"train": None, "val": data.val_path, "test": data.test_path}[split]
    if own and "@" not in own and (formats := optional_reader("formats")) and formats.is_hub_name(own):
        note_once(f"data.{split}_path names no split, so it is `train` of {own}. For another, add @validation or @test")
    return own or data.path


def split_mask(config: Config, split: str, rows: int) -> np.ndarray:
    """Returns which rows of `split_source` belong to the split."""
    if split == "test":
        return np.ones(rows, bool)
    mask = held_out(rows, config)
    return mask if split == "val" and not config.data.val_path else ~mask


def held_out(rows: int, config: Config) -> np.ndarray:
    """Returns which rows of data.path are for validation: none with data.val_path, or else a seeded share."""
    mask = np.zeros(rows, bool)
    if not config.data.val_path:
        if rows < 2:
            raise UserError(f"{config.data.path} has too few rows to hold some out: {rows}")
        count = min(max(1, round(rows * config.data.val_fraction)), rows - 1)
        mask[np.random.RandomState(derive_seed(config.seed, Seed.HOLD_OUT)).permutation(rows)[:count]] = True
    return mask
