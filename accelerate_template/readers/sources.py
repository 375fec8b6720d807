"""Records as a `datasets.Dataset`, for a task of your own."""

import itertools
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from ..config.schema import Config
from ..data.hold_out import digests_of, split_mask
from ..data.parts import own_source, split_source
from ..errors import UserError
from ..files import strict_json
from .cache import cached
from .grids import fold
from .hub import open_dataset
from .records import OF_THE_LIBRARY, Source

SPELLINGS: dict[Any, Any] = {  # a leading zero, as in 007, makes a code
    re.compile(r" *-?(0|[1-9]\d{0,17}) *"): int,
    re.compile(r" *[-+]?((0|[1-9]\d*)(\.\d*)?|\.\d+)([eE][-+]?\d+)? *"): float,
    re.compile(r"(?i)true|false"): lambda cell: cell.lower() == "true",
}


def load_split(config: Config, split: str) -> Any:
    """The "train", "val" or "test" rows of the `data:` section."""
    rows = load_rows(path := split_source(config, split))
    is_split = split != "test" and not own_source(config, "val") and not config.hold_out.is_legacy
    mask = split_mask(config, split, _input_digests(rows, path, config.data.target) if is_split else len(rows))
    return rows if mask.all() else rows.select(np.flatnonzero(mask), keep_in_memory=True)


def _input_digests(rows: Any, path: str | None, target: str) -> np.ndarray:
    """All columns but the target are taken for inputs."""

    def content(cell: Any) -> Any:
        is_file = isinstance(cell, dict) and cell.keys() == {"bytes", "path"}  # a picture or a sound
        return (cell["bytes"] or Path(cell["path"]).read_bytes()) if is_file else cell

    def fill(folder: Path) -> None:
        names = sorted((name for name in rows.column_names if fold(name) != fold(target)), key=fold)
        cells = (
            row.values() for block in rows.with_format("arrow").iter(1000) for row in block.select(names).to_pylist()
        )
        np.save(folder / "digests", digests_of(list(map(content, row)) for row in cells))

    return np.load(cached([Source(path).key, target], fill)[0] / "digests.npy")


def load_rows(path: str | None, streaming: bool = False) -> Any:
    """A memory-mapped `Dataset`, or with `streaming` an `IterableDataset`."""
    import datasets

    source = Source(path, streaming=streaming)
    if source.kind in OF_THE_LIBRARY:
        return open_dataset(source.path, streaming)
    if streaming:
        arguments = {"source": source, "shards": list(range(source.shards))}
        rows = datasets.IterableDataset.from_generator(_rows, gen_kwargs=arguments)
    else:
        rows = datasets.Dataset.from_file(str(cached(source.key, lambda folder: _write(source, folder))[0] / "rows"))
    return rows.cast_column("image", datasets.Image()) if source.kind == "images" else rows


def with_numbers(rows: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Of a CSV file: a column in which every cell is a number gets numbers."""
    for name in set().union(*rows):
        for pattern, convert in SPELLINGS.items():
            if all(pattern.fullmatch(row.get(name, "")) for row in rows):
                rows = [row | {name: convert(row[name])} for row in rows]
                break
    return rows


def _blocks(source: Source, records: Iterator[Any]) -> Iterator[list[dict[str, Any]]]:
    while rows := [record.cells for record in itertools.islice(records, 10_000)]:
        yield with_numbers(rows) if source.kind == "csv" else rows


def _rows(source: Source, shards: list[int]) -> Iterator[dict[str, Any]]:
    for index in shards:
        yield from itertools.chain.from_iterable(_blocks(source, source.shard(index)))


def _write(source: Source, folder: Path) -> None:
    """A column's type is known only when all of it has been seen."""
    types: dict[str, Any] = {}
    for rows in _blocks(source, iter(source)):
        for name in dict.fromkeys(itertools.chain(*rows)):
            try:
                both = [types.get(name, pa.null()), pa.array([row.get(name) for row in rows]).type]
                schemas = [pa.schema([(name, kind)]) for kind in both]
                types[name] = pa.unify_schemas(schemas, promote_options="permissive").types[0]
            except (pa.ArrowException, OverflowError):  # it has values of several types
                types[name] = pa.json_()
    if not types:
        raise UserError(f"{source.path} is empty")
    with pa.ipc.new_stream(str(folder / "rows"), schema := pa.schema(types)) as writer:
        for rows in _blocks(source, iter(source)):
            columns = {name: [row.get(name) for row in rows] for name in types}
            columns |= {name: list(map(strict_json, columns[name])) for name in types if types[name] == pa.json_()}
            writer.write_table(pa.table(columns, schema))
