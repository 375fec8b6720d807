"""Finds the separator and the header of a CSV or TSV file, and yields its rows or says which line is wrong."""

import csv
import itertools
import re
import unicodedata
from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from ..utils import UserError
from ..utils.files import detect_encoding

SEPARATORS = ",;\t|"
SAMPLE_LINES = 200
Record = tuple[int, list[str]]  # the line that it starts on, and its cells


def fold(name: str) -> str:
    return " ".join(unicodedata.normalize("NFC", name).casefold().split())


class Delimited:
    def __init__(self, path: Path, expected: Collection[str]) -> None:
        """The header is the row that has most of the `expected` names."""
        self.path, self.encoding = path, detect_encoding(path)
        sample = list(itertools.islice(self._lines(), SAMPLE_LINES))
        if any("\0" in line for line in sample):
            raise UserError(f"{path} is not a text file")
        guesses = [self._guess(sample, separator, set(map(fold, expected))) for separator in SEPARATORS]
        _, self.separator, (self.header_line, self.header), self.titles = max(guesses, key=lambda guess: guess[0])
        if not self.header:
            list(self._records(sample, self.separator))  # a broken quote has its own message
            raise UserError(f"{path} is empty")
        self.names = [name or f"column {number}" for number, name in enumerate(self.header, 1)]
        name, count = Counter(map(fold, self.names)).most_common(1)[0]
        if count > 1:
            raise UserError(f"{path}, line {self.header_line}: the header names {name} {count} times; is it a header?")

    def rows(self) -> Iterator[Record]:
        width = len(self.header)
        named = max(number for number, name in enumerate(self.header, 1) if name)
        for line, cells in self._records(self._lines(), self.separator):
            if line <= self.header_line:
                continue
            if len(cells) < named or any(cells[width:]):
                raise UserError(f"{self.path}, line {line}: {len(cells)} cells, but the header has {width}")
            if cells == self.header and width > 1:
                raise UserError(f"{self.path}, line {line}: the header again; were two files joined?")
            yield line, cells if len(cells) == width else (cells + [""] * width)[:width]

    def _lines(self) -> Iterator[str]:
        try:
            with self.path.open(encoding=self.encoding) as file:
                yield from (unicodedata.normalize("NFC", line) for line in file)
        except UnicodeError as error:
            raise UserError(f"{self.path} is not text in UTF-8, UTF-16 or Windows-1252: {error}") from None

    def _records(self, lines: Iterable[str], separator: str) -> Iterator[Record]:
        csv.field_size_limit(1 << 24)
        padding = re.compile(rf'(?<=") +(?={re.escape(separator)}|$)')  # which a strict reader refuses
        lines = (padding.sub("", line) if '" ' in line else line for line in lines)
        reader = csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=True)
        line = 1
        try:
            for cells in reader:
                if any(cells := [cell.strip() for cell in cells]):
                    yield line, cells
                line = reader.line_num + 1
        except csv.Error as error:
            raise UserError(f"{self.path}, line {line}: a quote is not closed where its cell ends ({error})") from None

    def _guess(self, sample: list[str], separator: str, expected: set[str]) -> tuple[tuple, str, Record, int]:
        records: list[Record] = []
        with suppress(UserError):  # the sample may end inside a quote
            records.extend(self._records(sample, separator))
        if not records:
            return (), separator, (0, []), 0
        usual = Counter(len(cells) for _, cells in records).most_common(1)[0][0]

        def merit(index: int) -> tuple[int, bool, bool]:
            cells = records[index][1]
            return len(expected & set(map(fold, cells))), len(cells) == usual, sum(map(bool, cells)) > len(cells) / 2

        index = max(range(min(len(records), 50)), key=merit)
        width = len(records[index][1])
        regular = sum(len(cells) == width for _, cells in records[index:]) / len(records[index:])
        return (merit(index)[0], width > 1, regular, width), separator, records[index], index
