"""What the datasets library opens for us: Hub names, Parquet files, and folders from `save_to_disk`."""

import glob
import re
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any

import pyarrow as pa
from pyarrow.parquet import read_schema

from ..data.cache import cache_entry, cached_lookup, writing_privately
from ..data.paths import HUB_NAME, Selection, files_checksum, list_files
from ..data.remote_files import data_path, fetched
from ..files import digest
from ..ranks import is_main_process
from ..remote import name_of
from .formats import find_data, reading


@cached_lookup
def open_dataset(path: str, streaming: bool) -> Any:
    """A memory-mapped `Dataset`, or with `streaming` an `IterableDataset`."""
    import datasets

    if not (is_main_process() and sys.stdout.isatty()):
        datasets.disable_progress_bars()
    datasets.logging.set_verbosity(datasets.logging.CRITICAL)  # it logs the errors that it then raises
    kind, files = find_data(path)
    if kind == "saved" or not streaming:
        fetched(list_files(path))
    with reading(f"{path} (there is no such file, so it was taken for a Hub name)" if kind == "hub" else path):
        if kind == "parquet":
            return _from_parquet(files, streaming)
        if hub := kind == "hub" and HUB_NAME.fullmatch(path):
            return _from_hub(hub["name"], hub["subset"], hub["split"] or "train", hub["revision"], streaming)
        rows = datasets.load_from_disk(files[0].parent if isinstance(path, Selection) else data_path(path))
        rows = rows["train"] if isinstance(rows, datasets.DatasetDict) else rows
        return rows.to_iterable_dataset(num_shards=min(len(rows), 64)) if streaming else rows


def fingerprint(path: str | None, streaming: bool = False) -> str:
    """Of the files that the readers use, or of what the Hub gave. A stream from the Hub has only its name."""
    if files := find_data(path)[1]:
        return files_checksum(tuple(files), streaming)
    if streaming:
        return str(path)
    rows = open_dataset(path, False)
    parts = [files_checksum((Path(file["filename"]),), False) for file in rows.cache_files]
    return digest([parts, str(rows.split), len(rows)])


def _from_parquet(files: list[Path], streaming: bool) -> Any:
    import datasets

    features = None
    if not streaming and len(schemas := dict.fromkeys(map(_columns_of, files))) > 1:
        features = datasets.Features.from_arrow_schema(pa.unify_schemas(list(schemas), promote_options="permissive"))
    names = [glob.escape(name_of(file)) for file in files]
    folder = cache_entry(["parquet", files_checksum(tuple(files), streaming)])  # the library would go by their times
    with writing_privately():
        return datasets.Dataset.from_parquet(names, features=features, cache_dir=str(folder), streaming=streaming)


def _columns_of(file: Path) -> Any:
    return read_schema(file).remove_metadata()


def _from_hub(name: str, subset: str | None, split: str, revision: str | None, streaming: bool) -> Any:
    import datasets

    if streaming:
        return datasets.load_dataset(name, subset, split=split, revision=revision, streaming=True)
    # `load_dataset` would fetch every split. With some left out, the result needs a folder of its own.
    wanted = sorted(re.findall(r"(?:^|\+)(\w+)", split))
    with writing_privately():
        builder = _builder(name, subset, revision, wanted)
        if (files := builder.config.data_files) and files.keys() >= set(wanted):
            builder.config.data_files, builder.info.splits = type(files)({name: files[name] for name in wanted}), None
        builder.download_and_prepare()
    return builder.as_dataset(split)


def _builder(name: str, subset: str | None, revision: str | None, splits: list[str]) -> Any:
    import datasets

    folder = cache_entry(["hub", splits, revision])
    return datasets.load_dataset_builder(name, subset, revision=revision, cache_dir=str(folder))


def split_names(path: str) -> list[str]:
    """Returns those of a Hub dataset, or none if it cannot be opened, which reading it will then report."""
    hub: Any = HUB_NAME.fullmatch(path)
    with suppress(Exception), writing_privately():
        builder = _builder(hub["name"], hub["subset"], hub["revision"], ["train"])
        return list(map(str, builder.config.data_files or builder.info.splits or ()))
    return []
