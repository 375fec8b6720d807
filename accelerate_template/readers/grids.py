"""The rows under the header of a CSV file, a TSV file or a workbook.

`csv.Sniffer` does not serve to find the separator: it fails under a title line, and on one column.
"""

import csv
import re
import unicodedata
from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from ..data.paths import format_of
from ..errors import UserError
from .cache import remark
from .lines import MAX_LINE, read_lines
from .workbooks import read_sheet

SEPARATORS = ",;\t|"
SAMPLE_LINES, SAMPLE_CHARACTERS, MAX_COLUMNS = 200, 1 << 20, 100_000
Row = tuple[int, list[Any]]  # the line that it starts on, and its cells


def fold(name: Any) -> str:
    return " ".join(unicodedata.normalize("NFC", str(name)).casefold().split())


class Grid:
    def __init__(self, file: Path, expected: Collection[str], trims: bool = True) -> None:
        """The header is the row that has most of the `expected` names. `trims` takes the spaces around cells."""
        self.file, self.expected, self.trims = file, set(map(fold, expected)), trims
        self.all_rows: Any
        if format_of(file) == "workbook":
            self.separator, self.all_rows = "", read_sheet(file, self._known, SAMPLE_LINES)
            sample = _filled(self.all_rows[:SAMPLE_LINES])
        else:
            lines = _first_lines(file)
            samples = {separator: self._sample(lines, separator) for separator in SEPARATORS}
            self.separator, sample = max(samples.items(), key=lambda item: self._merit(item[1]))
            self.all_rows = self._split(read_lines(file), self.separator)
        if not sample:
            list(self.all_rows)  # a broken quote has its own message
            raise UserError(f"{file} is empty")
        self.header_line, self.header = sample[titles := self._find_header(sample)]
        if titles:
            remark(f"{file}: the header is on line {self.header_line}, and what is above it is left out")
        if len(self.header) > MAX_COLUMNS:
            raise UserError(f"{file} has {len(self.header):,} columns, and the limit is {MAX_COLUMNS:,}")
        self.names = [str(name).strip() or f"column {number}" for number, name in enumerate(self.header, 1)]
        name, count = Counter(map(fold, self.names)).most_common(1)[0]
        if count > 1:
            raise UserError(f"{file}, line {self.header_line}: the header names {name} {count} times; is it a header?")

    def rows(self, with_blanks: bool = False) -> Iterator[Row]:
        """`with_blanks` keeps rows of empty cells. An empty line is no row."""
        width, is_unchecked = len(self.header), self.separator == "\t"  # most TSV files mean no quoting by a quote
        named = max(number for number, name in enumerate(self.header, 1) if name != "")
        for line, cells in self.all_rows:
            is_empty_line = len(cells) < named and not "".join(map(str, cells)).strip()
            if line <= self.header_line or is_empty_line or (_is_blank(cells) and not with_blanks):
                continue
            if len(cells) < named or not _is_blank(cells[width:]):
                raise UserError(f"{self.file}, line {line}: {len(cells)} cells, but the header has {width}")
            if cells == self.header and width > 1:
                raise UserError(f"{self.file}, line {line}: the header again; were two files joined?")
            if is_unchecked and (joined := [cell for cell in cells if "\t" in cell and "\n" in cell]):
                count, is_unchecked = joined[0].count("\n") + 1, False
                remark(f"{self.file}, line {line}: a quote here joins {count} lines into one row")
            yield line, cells if len(cells) == width else (cells + [""] * width)[:width]

    def _split(self, lines: Iterable[str], separator: str) -> Any:
        csv.field_size_limit(MAX_LINE)
        quoted, last = re.compile(rf'("(?:[^"]|"")*+")(?: +(?={re.escape(separator)}|$))?'), [""]

        def tidy(text: str) -> str:
            """Drops the spaces after a quoted cell, which a strict reader refuses."""
            last[0], opening = text, '"' * (reader.line_num >= line)  # if the cell began on an earlier line
            return quoted.sub(r"\1", opening + text)[len(opening) :] if self.trims and '" ' in text else text

        line = 1
        reader = csv.reader(map(tidy, lines), delimiter=separator, skipinitialspace=self.trims, strict=True)
        while line := reader.line_num + 1:
            try:
                cells = next(reader)
            except StopIteration:
                return
            except csv.Error as error:
                if separator != "\t" or reader.line_num > line:
                    raise UserError(f"{self.file}, line {line}: a quote does not end with its cell ({error})") from None
                cells = last[0].rstrip("\n").split("\t")  # most TSV files have no quoting
            yield line, list(map(str.strip, cells)) if self.trims else cells

    def _sample(self, lines: list[str], separator: str) -> list[Row]:
        rows: list[Row] = []
        with suppress(UserError):  # the sample may end inside a quote
            rows.extend(self._split(lines, separator))
        return _filled(rows)

    def _find_header(self, sample: list[Row]) -> int:
        usual = Counter(len(cells) for _, cells in sample).most_common(1)[0][0]

        def merit(index: int) -> tuple[int, bool, bool]:
            cells = sample[index][1]
            return self._known(cells), len(cells) == usual, cells.count("") < len(cells) / 2

        return max(range(min(len(sample), 50)), key=merit)

    def _merit(self, sample: list[Row]) -> tuple[Any, ...]:
        """Of a separator."""
        if not sample:
            return ()
        rows = [cells for _, cells in sample[self._find_header(sample) :]]
        width = len(rows[0])
        return self._known(rows[0]), width > 1, sum(len(cells) == width for cells in rows) / len(rows), width

    def _known(self, cells: list[Any]) -> int:
        return len(self.expected.intersection(map(fold, cells)))


def _first_lines(file: Path) -> list[str]:
    lines, size = [], 0
    for number, line in enumerate(read_lines(file), 1):
        if "\0" in line:
            raise UserError(f"{file}, line {number}: this is not text")
        if line.count(",") + line.count("\t") > 100 * MAX_COLUMNS:  # too many even to split
            raise UserError(f"{file}, line {number}: more than the limit of {MAX_COLUMNS:,} columns")
        lines.append(line)
        size += len(line)
        if number == SAMPLE_LINES or (size > SAMPLE_CHARACTERS and number > 5):
            break
    return lines


def _is_blank(cells: list[Any]) -> bool:
    return all(cell == "" for cell in cells)


def _filled(rows: list[Row]) -> list[Row]:
    return [row for row in rows if not _is_blank(row[1])]
