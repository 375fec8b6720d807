"""What the columns of a table hold, gathered chunk by chunk in bounded memory."""

from collections import Counter
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ..errors import UserError
from ..readers.labels import GAPS
from . import numbers
from .reading import Chunk

MOST_VALUES = 20_000
DATE = r"^((\d{4}|\d\d?)[-/. ](\d\d?|\pL{3,9})[-/. ]|\pL{3,9} \d\d?, )(\d{4}|\d\d?)([ T].*)?$"


class Column(NamedTuple):
    numbers: int
    words: int
    filled: int
    is_whole: bool


class Numbers:
    """The statistics of many columns at once. The first is the target."""

    def __init__(self, chunks: list[Chunk], names: list[str]) -> None:
        self.names, self.places, self.rows = names, {name: place for place, name in enumerate(names)}, 0
        self.marks = [mark or chunks[0].part["likely_mark"] for mark in chunks[0].marks(names)]
        self.count, self.words, self.filled, self.broken, self.unlike = np.zeros((5, len(names)), int)
        self.mean, self.squares = np.zeros((2, len(names)))
        self.lowest, self.highest = np.full((2, len(names)), np.nan)
        self.units: set[tuple[str, str]] = set()
        with np.errstate(all="ignore"):
            for chunk in filter(lambda chunk: len(chunk.rows), chunks):
                self._add(chunk, names)

    def _add(self, chunk: Chunk, names: list[str]) -> None:
        text, values = chunk.text(*names), chunk.numbers(*names)
        count = (is_number := ~np.isnan(values)).sum(0)
        mean, total = np.nansum(values, 0) / count.clip(1), (self.count + count).clip(1)
        self.squares += np.nansum((values - mean) ** 2, 0) + (mean - self.mean) ** 2 * self.count * count / total
        self.mean += (mean - self.mean) * count / total
        self.count, self.rows = self.count + count, self.rows + len(values)
        self.lowest = np.fmin(self.lowest, np.fmin.reduce(values))
        self.highest = np.fmax(self.highest, np.fmax.reduce(values))
        self.broken += (is_number & (values != values.round())).sum(0)
        self.words += chunk.words(names, values).sum(0)
        self.filled += np.asarray(pc.not_equal(text, "")).reshape(values.shape).sum(0)
        target = text.take(np.arange(len(text)) // len(names) * len(names))
        is_alike = np.asarray(pc.equal(pc.utf8_lower(text), pc.utf8_lower(target))).reshape(values.shape)
        has_target = ~np.asarray(pc.is_in(target, pa.array(["", *GAPS]))).reshape(values.shape)
        self.unlike += (has_target & ~is_alike & (values != values[:, :1])).sum(0)
        if len(places := np.flatnonzero(numbers.matches(text, numbers.UNIT) & is_number.ravel())):
            units = pc.extract_regex(text.take(places), f"(?P<unit>{numbers.UNIT})").field(0).to_pylist()
            self.units.update(zip((names[place] for place in places % len(names)), units, strict=True))

    def column(self, name: str) -> Column:
        at = self.places[name]
        return Column(int(self.count[at]), int(self.words[at]), int(self.filled[at]), not self.broken[at])

    def scaling(self, name: str) -> dict[str, Any]:
        at = self.places[name]
        if not np.isfinite(spread := np.sqrt(self.squares[at] / self.count[at])):
            raise UserError(f"the numbers in column {name} are too large")
        scale = float(spread) if self.lowest[at] < self.highest[at] else 1.0
        sizes = {"mean": float(self.mean[at]), "scale": scale, "range": float(self.highest[at] - self.lowest[at])}
        return {"name": name, **sizes, "decimal": self.marks[at]}

    def copies(self) -> list[str]:
        return [name for name, at in self.places.items() if at and self.filled[0] and not self.unlike[at]]

    def mixed_units(self) -> dict[str, list[str]]:
        mixed = [name for name, count in Counter(name for name, _ in self.units).items() if count > 1]
        return {name: sorted(unit for column, unit in self.units if column == name) for name in sorted(mixed)}


class Cells:
    """A closer look at one column: its commonest values, and the words among its numbers."""

    def __init__(self, chunks: list[Chunk], name: str) -> None:
        self.name, self.dates, self.has_codes, self.first_word = name, 0, False, ""
        self.counts: Counter[str] = Counter()
        self.values: set[float] = set()
        self.some_words: set[str] = set()
        for chunk in chunks:
            self._add(chunk)

    def _add(self, chunk: Chunk) -> None:
        text, values = chunk.text(self.name), chunk.numbers(self.name)
        if (words := chunk.words([self.name], values)[:, 0]).any():
            self.some_words.update(pc.unique(text.filter(words))[:4].to_pylist())
            self.dates += int(numbers.matches(text, DATE).sum())
            self.has_codes |= bool(numbers.matches(text, r"^0\d+$").any())
            self.first_word = self.first_word or not_a_number(chunk, self.name, words)
        if len(self.values) <= MOST_VALUES:
            self.values.update(values[~np.isnan(values)].tolist())
        counts = pc.value_counts(text)
        self.counts.update(dict(zip(counts.field(0).to_pylist(), counts.field(1).to_pylist(), strict=True)))
        if len(self.counts) > 2 * MOST_VALUES:  # a common value stays, however late it first shows
            self.counts = Counter(dict(self.counts.most_common(MOST_VALUES)))


def not_a_number(chunk: Chunk, name: str, rows: np.ndarray) -> str:
    cell = chunk.text(name)[int(rows.argmax())].as_py()
    return f"{chunk.where(rows)}: column {name} holds numbers, but this cell is {cell[:40]!r}"
