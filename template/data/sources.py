"""Finds the data that a path names, opens it with the datasets library, and tells whether it has changed."""

import functools
import glob
import hashlib
import os
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from ..config import Config
from ..utils import UserError, is_main_process
from ..utils.errors import did_you_mean
from ..utils.files import detect_encoding
from ..utils.seeds import derive_seed
from .cache import cache_root, cached, digest

FORMATS = {".csv": "csv", ".tsv": "csv", ".tab": "csv", ".jsonl": "json", ".ndjson": "json", ".json": "json"}
FORMATS |= {".parquet": "parquet", ".txt": "text", ".text": "text", ".md": "text", ".arrow": "saved"}
FORMATS |= dict.fromkeys([".png", ".jpg", ".jpeg", ".bmp", ".gif", ".webp", ".tif", ".tiff"], "images")
HUB_NAME = re.compile(r"(?P<name>\w[\w.-]*/\w[\w.-]*)(:(?P<subset>[^@]+))?(@(?P<split>.+))?")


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


def load_rows(path: str | None, streaming: bool = False) -> Any:
    """A memory-mapped `datasets.Dataset`, or with `streaming` an `IterableDataset`."""
    import datasets

    if not (is_main_process() and sys.stdout.isatty()):
        datasets.disable_progress_bars()
    datasets.logging.set_verbosity(datasets.logging.CRITICAL)  # it logs the errors that it then raises
    kind, files = find_data(path)
    with reading(f"{path} (there is no such file, so it was taken for a Hub name)" if kind == "hub" else path):
        if hub := kind == "hub" and HUB_NAME.fullmatch(str(path)):
            return datasets.load_dataset(hub["name"], hub["subset"], split=hub["split"] or "train", streaming=streaming)
        if not any(file.stat().st_size for file in files):
            raise UserError(f"{path} is empty")
        if kind == "saved":
            rows = datasets.load_from_disk(Path(str(path)).expanduser())
            rows = rows["train"] if isinstance(rows, datasets.DatasetDict) else rows
        elif kind == "images":  # each one's label is the name of its folder
            columns = {"image": [str(file) for file in files], "label": [file.parent.name for file in files]}
            rows = datasets.Dataset.from_dict(columns).cast_column("image", datasets.Image())
        else:
            cache = cache_root() / ("streams" if streaming else fingerprint(path))
            names = [glob.escape(str(file.resolve())) for file in files]
            read = getattr(datasets.Dataset, f"from_{kind}")
            return read(names, cache_dir=str(cache), streaming=streaming, **_options(kind, files, streaming))
        return rows.to_iterable_dataset(num_shards=min(len(rows), 64)) if streaming else rows


def _options(kind: str, files: list[Path], streaming: bool) -> dict[str, Any]:
    if kind == "parquet":
        return {}
    encodings = {"utf-8-sig"} if streaming else {detect_encoding(file) for file in files}
    if len(encodings) > 1:
        raise UserError(f"the files in {files[0].parent} mix the encodings {' and '.join(sorted(encodings))}")
    encoding = encodings.pop()
    if kind == "json" and encoding == "utf-8-sig":
        return {}
    separator = "," if files[0].suffix.lower() == ".csv" else "\t"
    options: dict[str, Any] = {"text": {"keep_linebreaks": True}, "csv": {"sep": separator, "na_filter": False}}
    return {"encoding": encoding, **options.get(kind, {})}


def require_columns(path: str | None, found: Any, *wanted: str) -> None:
    for name in wanted:
        if name not in found:
            raise UserError(f"{path} has no column {name}{did_you_mean(name, found)}")


def fingerprint(path: str | None, streaming: bool = False) -> str:
    """Changes when the content does. A stream is not read for this: its files' sizes and first bytes stand in."""
    files = find_data(path)[1]
    if not files:
        return str(path) if streaming else _hub_fingerprint(path)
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


@functools.cache
def _hub_fingerprint(path: str) -> str:
    return load_rows(path)._fingerprint


def data_fingerprints(config: Config) -> dict[str, str]:
    paths = {"data.path": config.data.path, "data.val_path": config.data.val_path}
    prints = {}
    for key, path in paths.items():
        try:
            prints[key] = fingerprint(path, config.data.streaming and key == "data.path") if path else ""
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


def held_out(rows: int, config: Config) -> np.ndarray:
    """Which rows of data.path are for validation, as a mask: none with data.val_path, or else a seeded share."""
    mask = np.zeros(rows, bool)
    if not config.data.val_path:
        if rows < 2:
            raise UserError(f"{config.data.path} has too few rows to hold some out: {rows}")
        count = min(max(1, round(rows * config.data.val_fraction)), rows - 1)
        mask[np.random.RandomState(derive_seed(config.seed, "hold-out")).permutation(rows)[:count]] = True
    return mask


def split_source(config: Config, split: str) -> str | None:
    return config.data.val_path if split == "val" and config.data.val_path else config.data.path


def split_mask(config: Config, split: str, rows: int) -> np.ndarray:
    """Which rows of `split_source` belong to the split."""
    mask = held_out(rows, config)
    return mask if split == "val" and not config.data.val_path else ~mask


def load_split(config: Config, split: str) -> Any:
    """The "train" or "val" rows of the `data:` section, as a `datasets.Dataset`."""
    rows = load_rows(split_source(config, split))
    mask = split_mask(config, split, len(rows))
    return rows if mask.all() else rows.select(np.flatnonzero(mask), keep_in_memory=True)
