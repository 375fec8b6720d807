"""What only the whole of a file tells: its decimal marks, and which of its rows are totals."""

from typing import Any, NamedTuple

import numpy as np

from ..readers.cache import remark
from ..readers.records import Record
from ..readers.totals import WORDS
from . import numbers

Place = tuple[int, int, str]  # a row's chunk, its number there, and its file and line


class Marks:
    """Which decimal mark each column of a file has: by its own cells, or else by the file's other columns."""

    def __init__(self) -> None:
        self.counts: dict[str, np.ndarray] = {}  # of cells that are numbers only with a point, only a comma, neither
        self.doubts: dict[str, str] = {}
        self.has_percent = False

    def see(self, records: list[Record], names: list[str], text: Any, point: np.ndarray, comma: np.ndarray) -> None:
        self.has_percent |= bool(numbers.matches(text, "%").any())
        has_point, has_comma = ~np.isnan(point), ~np.isnan(comma)
        is_word = ~has_point & ~has_comma & ~numbers.is_missing(text).reshape(point.shape)
        found = np.stack([has_point & ~has_comma, has_comma & ~has_point, is_word]).sum(1).T
        for name, counts in zip(names, found, strict=True):
            self.counts[name] = self.counts.get(name, 0) + counts
        is_doubtful = has_point & has_comma & (point != comma)
        for column in np.flatnonzero(is_doubtful.any(0)):
            if names[column] not in self.doubts:
                row = int(is_doubtful[:, column].argmax())
                self.doubts[names[column]] = (
                    f"{records[row].where}: {text[row * len(names) + column]} in {names[column]}"
                )

    def decide(self, likely: str) -> dict[str, Any]:
        own = {
            name: ".,"[int(commas > points)] for name, (points, commas, _) in self.counts.items() if points or commas
        }
        # One odd cell, or a column of text, says nothing of the other columns.
        shown = {own[name] for name, (points, commas, words) in self.counts.items() if max(points, commas) > 1 > words}
        mark = shown.pop() if len(shown) == 1 else None
        for name in [name for name in self.doubts if name not in own and not mark][:3]:
            meaning = f"a decimal {'comma' if likely == ',' else 'point'}, unless training had the other"
            remark(f"{self.doubts[name]} is ambiguous, and is read with {meaning}")
        return {"marks": own, "mark": mark, "likely_mark": likely, "has_percent": self.has_percent}


class Tally(NamedTuple):
    """The sum and the count of some rows' numbers, by both readings of the decimal mark and by columns."""

    sums: Any = 0.0
    counts: Any = 0

    def add(self, values: np.ndarray) -> "Tally":
        return Tally(self.sums + np.nansum(values, 1), self.counts + (~np.isnan(values)).sum(1))

    def since(self, earlier: "Tally") -> "Tally":
        return Tally(self.sums - earlier.sums, self.counts - earlier.counts)

    def is_summed_up_by(self, row: np.ndarray) -> bool:
        """One small number may be a sum by chance, so that takes more rows than several numbers do."""
        is_filled = ~np.isnan(row) & (self.counts > 1)
        is_sum = np.isclose(self.sums, row, rtol=1e-5, atol=0) & (row != 0) & is_filled
        is_mean = (
            np.isclose(self.sums / np.maximum(self.counts, 1), row, rtol=1e-5, atol=0) & (row % 1 != 0) & is_filled
        )
        fits = is_sum | is_mean
        is_no_chance = (fits.sum(1) > 1) | (fits & (self.counts > 3)).any(1)
        return bool((is_no_chance & (2 * fits.sum(1) >= is_filled.sum(1))).any())


class Sums:
    """Finds by their numbers the totals that their name and place leave open."""

    def __init__(self) -> None:
        self.sizes = self.counts = self.last = np.zeros(1)
        self.ordinary, self.chunks = Tally(), 0
        self.named: list[tuple[Place, np.ndarray, Tally]] = []  # with its numbers, and the ordinary rows above it

    @np.errstate(all="ignore")
    def see(self, records: list[Record], text: Any, values: np.ndarray) -> None:
        """Takes a chunk. `values` has both readings of the decimal mark, by rows, by columns."""
        sizes = np.nan_to_num(np.abs(values))
        self.sizes, self.counts, self.last = self.sizes + sizes.sum(1), self.counts + (sizes > 0).sum(1), sizes[:, -1]
        self.last_place: Place = self.chunks, len(records) - 1, records[-1].where
        start = 0
        for row in np.flatnonzero(
            numbers.matches(text, rf"(?i)^({WORDS}):?$").reshape(len(records), -1).any(1)
        ).tolist():
            self.ordinary, start = self.ordinary.add(values[:, start:row]), row + 1
            self.named.append(((self.chunks, row, records[row].where), values[:, row].copy(), self.ordinary))
        self.ordinary, self.chunks = self.ordinary.add(values[:, start:]), self.chunks + 1

    @np.errstate(all="ignore")
    def totals(self, with_inner: bool) -> list[Place]:
        """Returns a last row with a sum of all others, and each named row that sums up a stretch or the whole."""
        is_last_a_total = (np.isclose(self.sizes / 2, self.last, rtol=1e-5, atol=0) & (self.counts > 10)).any()
        found, previous = {self.last_place} if is_last_a_total else set(), Tally()
        for place, row, above in self.named if with_inner else ():
            if any(tally.is_summed_up_by(row) for tally in (above.since(previous), above, self.ordinary)):
                found.add(place)
            previous = above
        return sorted(found)
