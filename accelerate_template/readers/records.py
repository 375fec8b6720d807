"""The one way from a name to records, whatever the format. Each record knows its file and its line."""

import itertools
import json
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from ..data.paths import list_files
from ..data.remote_files import borrowed, fetched
from ..errors import UserError, did_you_mean
from .cache import remark
from .formats import find_data, other_files, reading
from .grids import Grid, fold
from .hub import fingerprint, open_dataset
from .lines import read_lines
from .totals import without_totals

OF_THE_LIBRARY = ("hub", "parquet", "saved")
WRAPPERS = ("data", "results", "records", "rows", "items")  # as in {"data": [...]}


class Record(NamedTuple):
    file: str
    unit: str  # what `number` counts: lines or rows
    number: int
    cells: dict[str, Any]

    @property
    def where(self) -> str:
        return f"{self.file}, {self.unit} {self.number}"

    def name_of(self, column: str) -> str | None:
        """The column as this record spells it."""
        return column if column in self.cells else next((n for n in self.cells if fold(n) == fold(column)), None)

    def get(self, column: str) -> Any:
        """NaN, which pandas writes for a gap, is None."""
        cell = self.cells.get(self.name_of(column))  # type: ignore[arg-type]
        return cell if cell == cell else None

    def text(self, column: str) -> str:
        """Empty for a null."""
        if self.name_of(column) is None:
            raise UserError(f"{self.where} has no column {column}, only {', '.join(list(self.cells)[:20])}")
        if isinstance(cell := self.get(column), list | dict):
            raise UserError(f"{self.where}: {column} should be text, but is a {type(cell).__name__}")
        return "" if cell is None else str(cell)


class ArrowRecord(Record):
    """One from Parquet or the Hub. Arrow has given each nested object the keys of all the others, as nulls."""


class Source:
    """A text file has the column `text`. The cells of a CSV file are text, whatever they look like."""

    def __init__(
        self,
        path: str | None,
        expected: Collection[str] = (),
        *,
        streaming: bool = False,
        trims: bool = False,
        with_blanks: bool = False,
        with_totals: bool = False,
    ) -> None:
        """`expected` columns help to find a header."""
        self.kind, self.files = find_data(path)
        if not streaming or self.kind == "images":
            fetched(list_files(path))
        self.path, self.expected, self.streaming = str(path), expected, streaming
        self.trims, self.with_blanks, self.with_totals = trims, with_blanks, with_totals
        self.separator = ""  # of the file that is being read
        skipped = [file for file in other_files(path) if not (self.kind == "images" and file.stem == "metadata")]
        if self.kind != "saved" and skipped:
            remark(
                f"{path}: {len(self.files):,} files are read, and {len(skipped):,} skipped, such as {skipped[0].name}"
            )

    @property
    def key(self) -> list[Any]:
        """For the cache."""
        names = [self.path, *map(str, self.files), *sorted(self.expected)]
        return [fingerprint(self.path, self.streaming), names, self.trims, self.with_blanks, self.with_totals]

    @property
    def shards(self) -> int:
        if self.kind in OF_THE_LIBRARY:
            return open_dataset(self.path, True).num_shards if self.streaming else 1
        return 1 if self.kind == "images" else len(self.files)

    def __iter__(self) -> Iterator[Record]:
        return itertools.chain.from_iterable(map(self.shard, range(self.shards)))

    def shard(self, index: int) -> Iterator[Record]:
        is_a_file = self.kind not in OF_THE_LIBRARY
        with borrowed(self.files[index] if is_a_file else self.path) as file, reading(file):
            if self.kind in OF_THE_LIBRARY:
                yield from self._dataset_rows(index)
            elif self.kind == "json":
                yield from _json_rows(file)
            elif self.kind == "images":
                for number, picture in enumerate(self.files, 1):
                    yield Record(self.path, "file", number, {"image": str(picture), "label": picture.parent.name})
            elif self.kind == "text" and not self.trims:  # a table may be saved as .txt
                for number, line in enumerate(read_lines(file), 1):
                    yield Record(str(file), "line", number, {"text": line})
            else:
                yield from self._grid_rows(Grid(file, self.expected, self.trims))

    def _grid_rows(self, grid: Grid) -> Iterator[Record]:
        self.separator, rows = grid.separator, grid.rows(self.with_blanks)
        for line, cells in rows if self.with_totals else without_totals(grid.file, rows):
            yield Record(str(grid.file), "line", line, dict(zip(grid.names, cells, strict=True)))

    def _dataset_rows(self, index: int) -> Iterator[Record]:
        rows, numbers = open_dataset(self.path, self.streaming), itertools.count(1)
        part = rows.shard(rows.num_shards, index) if self.streaming else rows
        # Unlike plain iteration, `iter` does not shard again in a loader worker.
        for columns in part.iter(max(1, 20_000 // len(rows.features or "_" * 20))):
            for name, feature in (rows.features or {}).items():
                if self.trims and (classes := getattr(feature, "names", None)):  # a ClassLabel, in which -1 is none
                    columns[name] = [None if label in (None, -1) else classes[label] for label in columns[name]]
            for cells in zip(*columns.values(), strict=True):
                yield ArrowRecord(self.path, "row", next(numbers), dict(zip(columns, cells, strict=True)))


def _json_rows(file: Path) -> Iterator[Record]:
    """JSON Lines, or one list of objects."""
    lines = ((number, line) for number, line in enumerate(read_lines(file), 1) if not line.isspace())
    start = list(itertools.islice(lines, 2))
    first = start[0][1].strip() if start else ""
    if first.startswith("[") or first == "{":
        whole = _parsed("".join(read_lines(file)), file, 1)
        unit, values = "row", enumerate(whole if isinstance(whole, list) else [whole], 1)
    else:
        unit, values = "line", ((n, _parsed(line, file, n)) for n, line in itertools.chain(start, lines))  # type: ignore[assignment]
    is_one_object = first == "{" or (len(start) == 1 and unit == "line")
    for number, cells in values:
        if not isinstance(cells, dict):
            raise UserError(f'{file}, {unit} {number}: a record should be an object, as in {{"column": value}}')
        inner = next(filter(None, map(cells.get, WRAPPERS)), None) if is_one_object else None
        if isinstance(inner, list) and all(type(row) is dict for row in inner):
            yield from (Record(str(file), "row", n, row) for n, row in enumerate(inner, 1))
        elif is_one_object and ("columns" in cells or all(isinstance(cell, dict) for cell in cells.values())):
            raise UserError(f"{file} holds a table by columns: save it with to_json(orient='records', lines=True)")
        else:
            yield Record(str(file), unit, number, cells)


def _parsed(text: str, file: Path, first_line: int) -> Any:
    try:
        value = json.loads(text.rstrip())
        if "\\ud" in text or "\\uD" in text:  # perhaps half of an emoji, where a text was cut
            value = json.loads(json.dumps(value, ensure_ascii=False).encode(errors="replace"))
        return value
    except json.JSONDecodeError as error:
        place = f"{file}, line {first_line + error.lineno - 1}"
        raise UserError(f"{place} is not JSON: {error.msg}, at character {error.colno}") from None
    except RecursionError:
        raise UserError(f"{file}, line {first_line}: nested more deeply than Python can read") from None


def require_columns(path: str | None, found: Any, *wanted: str) -> None:
    for name in wanted:
        if name not in found:
            raise UserError(f"{path} has no column {name}{did_you_mean(name, found)}")
