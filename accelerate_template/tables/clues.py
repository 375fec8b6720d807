"""What only the whole of a file tells: its decimal marks, and whether its last row is a total."""

from typing import Any

import numpy as np

from ..readers.cache import remark
from ..readers.records import Record
from . import numbers


class Marks:
    """Which decimal mark each column of a file has: by its own cells, or else by the file's other columns."""

    def __init__(self) -> None:
        self.counts: dict[str, np.ndarray] = {}  # of cells that are numbers only with a point, only a comma, neither
        self.doubts: dict[str, str] = {}

    def see(self, records: list[Record], names: list[str], text: Any, point: np.ndarray, comma: np.ndarray) -> None:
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
        return {"marks": own, "mark": mark, "likely_mark": likely}


class Sums:
    """Finds a total that has no word to name it, by its numbers."""

    def __init__(self) -> None:
        self.sums = self.counts = self.last = np.zeros(1)

    def see(self, values: np.ndarray) -> None:
        """Both readings of the decimal mark, by rows, by columns."""
        sizes = np.nan_to_num(np.abs(values))
        with np.errstate(over="ignore"):
            self.sums, self.counts, self.last = self.sums + sizes.sum(1), self.counts + (sizes > 0).sum(1), sizes[:, -1]

    def is_last_a_total(self) -> bool:
        return bool((np.isclose(self.sums / 2, self.last, rtol=1e-5, atol=0) & (self.counts > 10)).any())
