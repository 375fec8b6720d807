"""A table of any format as chunks of cells, each as text and as a number, parsed once and kept on disk."""

import functools
import itertools
import json
import unicodedata
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ..console import progress_bar
from ..errors import UserError
from ..readers.cache import cached, remark
from ..readers.grids import MAX_COLUMNS, fold
from ..readers.records import Record, Source, require_columns
from ..readers.totals import remark_total
from . import numbers
from .clues import Marks, Sums

CHUNK_CELLS = 400_000


class Chunk:
    """Some rows of one file. The cells are one flat array, so that a wide table costs no more than a long one."""

    def __init__(self, path: Path, part: dict[str, Any], rows: np.ndarray, blanks: Collection[str] = ()) -> None:
        """`blanks` are columns that the table has, although these records may not."""
        self.path, self.part, self.rows, self.file = path, part, rows, part["file"]
        self.names: list[str] = list(dict.fromkeys([*part["names"], *blanks])) if blanks else part["names"]

    def columns(self, names: Sequence[str]) -> list[int]:
        places = _places(tuple(self.names))
        for name in names:
            if name not in places and fold(name) not in places:
                require_columns(self.file, self.names, name)
        return [places[name] if name in places else places[fold(name)] for name in names]

    def text(self, *names: str) -> Any:
        """Row after row."""
        return self._take("text", names).fill_null("")

    def numbers(self, *names: str, usual_marks: Sequence[str] = (), as_shares: bool = True) -> np.ndarray:
        """Rows by columns. `usual_marks` decide where the file does not. `as_shares`, 38% is 0.38, as in a workbook."""
        marks = zip(self.marks(names), usual_marks or [""] * len(names), strict=True)
        has_comma = [(mark or usual or self.part["likely_mark"]) == "," for mark, usual in marks]
        point, comma = (self._take(mark, names).to_numpy(zero_copy_only=False) for mark in ("point", "comma"))
        values = np.where(has_comma, comma.reshape(-1, len(names)), point.reshape(-1, len(names)))
        if as_shares and self.part["has_percent"]:
            is_percent = numbers.matches(self.text(*names), "%").reshape(values.shape)
            values[is_percent] = [float(f"{value / 100:.15g}") for value in values[is_percent]]
        return values

    def for_output(self, names: Sequence[str], with_points: bool) -> list[list[str]]:
        """The cells as they were, or `with_points` for decimal commas. Empty in a column that this file lacks."""
        lacking = [name for name in names if fold(name) not in _places(tuple(self.names))]
        whole = Chunk(self.path, self.part, self.rows, lacking)
        values = whole.numbers(*names, as_shares=False)
        cells = np.array(whole.text(*names).to_pylist(), object).reshape(values.shape)
        by_point = whole._take("point", names).to_numpy(zero_copy_only=False).reshape(values.shape)
        has_comma = ~np.isnan(values) & (values != by_point) & with_points & ~whole.words(names, values).any(0)
        cells[has_comma] = [cell.translate(str.maketrans(",", ".", ".")) for cell in cells[has_comma]]
        return cells.tolist()

    def words(self, names: Sequence[str], values: np.ndarray) -> np.ndarray:
        """Which of these cells are neither numbers nor missing."""
        return np.isnan(values) & ~numbers.is_missing(self.text(*names)).reshape(values.shape)

    def marks(self, names: Sequence[str]) -> list[str | None]:
        return [self.part["marks"].get(self.names[place], self.part["mark"]) for place in self.columns(names)]

    def where(self, rows: np.ndarray) -> str:
        """The place of the first row in a mask."""
        return f"{self.file}, {self.part['unit']} {np.load(self.path.with_suffix('.npy'))[self.rows[rows.argmax()]]}"

    def _take(self, field: str, names: Sequence[str]) -> Any:
        columns, width = np.array(self.columns(names), int), len(self.part["names"])
        places = pa.array(
            (self.rows[:, None] * width + columns).ravel(), mask=np.tile(columns >= width, len(self.rows))
        )
        with pa.memory_map(str(self.path)) as file:
            return pa.ipc.open_file(file).get_batch(0)[field].take(places)


@functools.lru_cache(4)
def _places(names: tuple[str, ...]) -> dict[str, int]:
    return {spell(name): place for spell in (fold, str) for place, name in enumerate(names)}


class Table:
    def __init__(
        self,
        path: str | None,
        expected: Collection[str],
        with_totals: bool = True,
        with_blanks: bool = False,
        inner_totals: bool = False,
    ) -> None:
        """With `inner_totals`, a total that other rows follow is left out too."""
        self.source = Source(path, expected, trims=True, with_totals=with_totals, with_blanks=with_blanks)
        if self.source.kind == "images":
            raise UserError(f"{path} holds pictures: name the table's files, as in '{Path(str(path), '*.csv')}'")
        if len(parts := {file.parent.name for file in self.source.files if "=" in file.parent.name}) > 1:
            remark(f"{path}: a folder's name such as {min(parts)} is no column. Save the table without partitions")
        self.path, self.key, self.inner_totals = str(path), [self.source.key, inner_totals], inner_totals
        self.folder, self.files = cached(self.key, self._prepare)
        self.length = sum(length - len(totals) for file in self.files for _, length, totals in file["chunks"])
        if not self.length:
            raise UserError(f"{path} has no rows")
        self.names = list({fold(name): name for file in self.files for name in file["all_names"]}.values())

    def chunks(self, rows: np.ndarray | None = None) -> Iterator[Chunk]:
        """In order, with only the rows of the mask."""
        start, paths = 0, (self.folder / str(index) for index in itertools.count())
        for file in self.files:
            for names, length, totals in progress_bar(file["chunks"], f"preparing {file['file']}"):
                part, own = file | {"names": names or file["all_names"]}, np.delete(np.arange(length), totals)
                chosen = own if rows is None else own[rows[start : start + len(own)]]
                yield Chunk(next(paths), part, chosen, self.names if self.source.kind == "json" else ())
                start += len(own)

    def _prepare(self, folder: Path) -> list[dict[str, Any]]:
        files, paths = [], (folder / str(index) for index in itertools.count())
        for file, records in itertools.groupby(
            progress_bar(self.source, f"reading {self.path}"), lambda record: record.file
        ):
            marks, sums, chunks, all_names = Marks(), Sums(), list[Any](), dict[str, None]()
            may_sum = self.source.kind in ("csv", "workbook") and not self.source.with_totals
            for first in records:
                block = [first, *itertools.islice(records, CHUNK_CELLS // (len(first.cells) + 1))]  # noqa: B031
                names = _write(block, next(paths), marks, sums if may_sum else None)
                all_names |= dict.fromkeys(names)
                chunks.append((names if self.source.kind == "json" else None, len(block), []))
                likely = "," if self.source.separator == ";" else "."
            for chunk, row, where in sums.totals(self.inner_totals) if may_sum else ():
                remark_total(where)
                chunks[chunk][2].append(row)
            about = {"file": file, "unit": first.unit, "all_names": list(all_names), "chunks": chunks}
            files.append(about | marks.decide(likely))
        return files


def _write(records: list[Record], path: Path, marks: Marks, sums: Sums | None) -> list[str]:
    keys = list(dict.fromkeys(itertools.chain.from_iterable(record.cells for record in records)))
    if len(keys) > MAX_COLUMNS or len(keys) * len(records) > 50 * CHUNK_CELLS:
        raise UserError(f"{records[0].where}: these records have {len(keys):,} different columns, which is too many")
    if len(set(map(fold, keys))) < len(keys):
        keys = _spelt_alike(records, keys)
    cells = list(itertools.chain.from_iterable(map(record.cells.get, keys) for record in records))
    is_text = np.fromiter((type(cell) is str for cell in cells), bool, len(cells))
    text = pa.array(cells if is_text.all() else list(map(_as_text, cells)), pa.large_string())
    text = pc.utf8_trim_whitespace(text if pc.all(pc.string_is_ascii(text)).as_py() else _composed(text))
    point, comma = numbers.parse(text)
    comma = np.where(is_text, comma, point)  # a number that came with its type is not read again
    names = [key.strip() or f"column {number}" for number, key in enumerate(keys, 1)]
    marks.see(records, names, text, point.reshape(len(records), -1), comma.reshape(len(records), -1))
    if sums:
        sums.see(records, text, np.stack([point, comma]).reshape(2, len(records), -1))
    table = pa.table({"text": text, "point": point, "comma": comma})
    with pa.ipc.new_file(str(path), table.schema) as writer:
        writer.write_table(table)
    np.save(path.with_suffix(".npy"), [record.number for record in records])
    return names


def _spelt_alike(records: list[Record], keys: list[str]) -> list[str]:
    """Renames `Area` to `area` in the records that have only one of the two."""
    first = {fold(key): key for key in reversed(keys)}
    for cells in (record.cells for record in records):
        for key in [key for key in cells if first[fold(key)] not in cells]:
            cells[first[fold(key)]] = cells.pop(key)
    return list(dict.fromkeys(itertools.chain.from_iterable(record.cells for record in records)))


def _composed(text: Any) -> Any:
    return pa.array([unicodedata.normalize("NFC", cell) for cell in text.to_pylist()], text.type)


def _as_text(cell: Any) -> str:
    if isinstance(cell, float):
        return repr(cell).removesuffix(".0")
    return "" if cell is None else json.dumps(cell, default=str) if isinstance(cell, bool | list | dict) else str(cell)
