"""A table of any format as chunks of text cells, parsed once and kept on disk."""

import itertools
import json
from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ..data.cache import cached
from ..data.sources import find_data, fingerprint, load_rows, reading, require_columns
from ..utils import UserError
from ..utils.console import progress_bar
from . import numbers
from .delimited import Delimited, fold

CHUNK_CELLS = 400_000


@dataclass
class Chunk:
    cells: Any  # an Arrow table of text
    lines: np.ndarray
    file: str
    unit: str  # what `lines` counts
    decimal_commas: list[str]  # the columns that have them
    is_sure: bool  # of that

    @cached_property
    def _names(self) -> dict[str, str]:
        return {fold(each): each for each in self.cells.column_names}

    def name_of(self, name: str) -> str:
        if fold(name) not in self._names:
            require_columns(self.file, self.cells.column_names, name)
        return self._names[fold(name)]

    def text(self, name: str) -> Any:
        return self.cells[self.name_of(name)].combine_chunks()

    def decimal(self, name: str) -> str:
        return "," if self.name_of(name) in self.decimal_commas else "."

    def numbers(self, name: str, usual_decimal: str | None = None) -> np.ndarray:
        return numbers.parse(
            self.text(name), self.decimal(name) if self.is_sure or not usual_decimal else usual_decimal
        )

    def where(self, rows: np.ndarray) -> str:
        """The place of the first row in a mask."""
        return f"{self.file}, {self.unit} {self.lines[rows.argmax()]}"

    def only(self, rows: np.ndarray) -> "Chunk":
        return replace(self, cells=self.cells.filter(rows), lines=self.lines[rows])


class Table:
    def __init__(self, path: str | None, expected: Collection[str]) -> None:
        kind, files = find_data(path)
        self.path, self.expected = str(path), expected
        self.files = files if kind in ("csv", "text") else None
        self.key = [fingerprint(path), self.path, sorted(expected)]
        with reading(path):
            self.folder, found = cached(self.key, self._prepare)
        self.parts, self.notes = found["parts"], found["notes"]
        self.length = sum(part["rows"] for part in self.parts)
        if not self.length:
            raise UserError(f"{path} has no rows")

    def chunks(self, rows: np.ndarray | None = None) -> Iterator[Chunk]:
        """In order, with only the rows of the mask. One is mapped into memory at a time."""
        from datasets import Dataset

        start = 0
        for index, part in enumerate(progress_bar(self.parts, f"preparing {self.path}")):
            cells = Dataset.from_file(str(self.folder / f"{index}.arrow")).data.table
            lines = cells[""].to_numpy()
            chunk = Chunk(cells.drop([""]), lines, part["file"], part["unit"], part["decimal_commas"], part["is_sure"])
            yield chunk if rows is None else chunk.only(rows[start : start + part["rows"]])
            start += part["rows"]

    def _prepare(self, folder: Path) -> dict[str, Any]:
        parts: list[dict[str, Any]] = []
        notes: list[str] = []
        for file in self.files or [None]:  # type: ignore[list-item]
            source = Delimited(file, self.expected) if file else None
            if source and source.titles:
                notes.append(f"{file}: the header is on line {source.header_line}, and what is above it is left out")
            marks, first = _Marks(), len(parts)
            chunks = _delimited_chunks(source) if source else _other_chunks(self.path)
            for lines, columns in progress_bar(chunks, f"reading {file or self.path}"):
                table = pa.table({"": lines, **columns})  # no column's name is empty
                with pa.ipc.new_stream(str(folder / f"{len(parts)}.arrow"), table.schema) as writer:
                    writer.write_table(table)
                parts.append({"file": str(file or self.path), "unit": "line" if file else "row", "rows": len(lines)})
                marks.see(lines, columns)
            commas, doubts = marks.decide(comma_is_likely=bool(source and source.separator == ";"))
            notes += [f"{file or self.path}, {'line' if file else 'row'} {doubt}" for doubt in doubts]
            for part in parts[first:]:
                part |= {"decimal_commas": commas, "is_sure": any(marks.proven.values())}
        return {"parts": parts, "notes": notes}


class _Marks:
    """Which decimal mark each column of a file has: by its own cells, or else by the other columns'."""

    def __init__(self) -> None:
        self.names: list[str] = []
        self.proven: dict[str, set[str]] = {".": set(), ",": set()}
        self.doubtful: dict[str, str] = {}

    def see(self, lines: Any, columns: dict[str, Any]) -> None:
        self.names = list(columns)
        for name, cells in columns.items():
            for mark, names in self.proven.items():
                if name not in names and numbers.proves(cells, mark):
                    names.add(name)
            if name not in self.doubtful and (rows := numbers.matches(cells, r"^-?[1-9]\d?\d?[.,]\d\d\d$")).any():
                self.doubtful[name] = f"{lines[rows.argmax()]}: {cells[int(rows.argmax())]} in {name}"

    def decide(self, comma_is_likely: bool) -> tuple[list[str], list[str]]:
        points, commas = self.proven["."], self.proven[","]
        if points or commas:
            return [name for name in self.names if name in commas or (commas and name not in points)], []
        meaning = f"a decimal {'comma' if comma_is_likely else 'point'}, unless training had the other"
        doubts = [f"{place} is ambiguous, and is read with {meaning}" for place in self.doubtful.values()]
        return self.names if comma_is_likely else [], doubts


def _delimited_chunks(source: Delimited) -> Iterator[tuple[Any, dict[str, Any]]]:
    rows = source.rows()
    while chunk := list(itertools.islice(rows, max(1000, CHUNK_CELLS // len(source.names)))):
        lines, records = zip(*chunk, strict=True)
        columns = zip(source.names, zip(*records, strict=True), strict=True)
        yield lines, {name: pa.array(cells, pa.string()) for name, cells in columns}


def _other_chunks(path: str) -> Iterator[tuple[Any, dict[str, Any]]]:
    rows, start = load_rows(path), 1
    for table in rows.with_format("arrow").iter(max(1000, CHUNK_CELLS // len(rows.column_names))):
        columns = {
            name.strip() or f"column {number}": _as_text(table[name].combine_chunks(), rows.features[name])
            for number, name in enumerate(table.column_names, 1)
        }
        yield np.arange(start, start + len(table)), columns
        start += len(table)


def _as_text(cells: Any, feature: Any) -> Any:
    if names := getattr(feature, "names", None):  # a ClassLabel, in which -1 is no label
        cells = pc.take(pa.array(names), pc.if_else(pc.less(cells, 0), None, cells))
    elif pa.types.is_nested(cells.type) or pa.types.is_binary(cells.type):
        cells = pa.array([json.dumps(cell, default=str) for cell in cells.to_pylist()])
    elif isinstance(cells, pa.ExtensionArray):  # JSON of mixed types, such as numbers and "n/a"
        cells = pa.array(
            [None if (text := json.loads(cell or "null")) is None else str(text) for cell in cells.to_pylist()]
        )
    return pc.utf8_trim_whitespace(pc.cast(cells, pa.string())).fill_null("")
