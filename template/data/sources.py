"""Opens the data that a path names with the datasets library."""

import glob
import sys
from pathlib import Path
from typing import Any

import numpy as np

from ..config import Config
from ..utils import UserError, is_main_process
from ..utils.errors import did_you_mean
from ..utils.files import detect_encoding
from .cache import cache_root
from .files import FORMATS, HUB_NAME, find_data, find_files, reading  # noqa: F401  (tasks import them from here)
from .fingerprints import fingerprint, fingerprints_of
from .splits import held_out, split_mask, split_source  # noqa: F401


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


def load_split(config: Config, split: str) -> Any:
    """The "train", "val" or "test" rows of the `data:` section, as a `datasets.Dataset`."""
    rows = load_rows(split_source(config, split))
    mask = split_mask(config, split, len(rows))
    return rows if mask.all() else rows.select(np.flatnonzero(mask), keep_in_memory=True)


def data_fingerprints(config: Config) -> dict[str, str]:
    """For the released eval.py."""
    return fingerprints_of(config.data)
