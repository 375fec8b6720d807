"""Rows that sum up other rows, as spreadsheets add them."""

import re
from collections.abc import Iterable, Iterator
from pathlib import Path

from .cache import remark
from .grids import Row

WORDS = "totals?|sum|summe|gesamt|totale|totaal|mean|average"
TOTAL = re.compile(rf"(?i)((?P<level>grand|sub)[ -]?)?({WORDS}):?|(?P<group>.+) total")


def without_totals(file: Path, rows: Iterable[Row]) -> Iterator[Row]:
    """Leaves out subtotals, and last rows whose first word is one such as Total, unless that is a category."""
    seen: set[str] = set()
    footer: dict[str, Row] = {}  # until an ordinary row follows
    above: list[str] = []
    for line, cells in rows:
        name = next((cell for cell in cells if type(cell) is str and cell[:1].isalpha()), "").strip()
        word = TOTAL.fullmatch(name) if len(cells) > 1 and name not in seen else None
        if word and (word["level"] or word["group"] in above):
            remark_total(f"{file}, line {line}")
        elif word and not word["group"]:
            footer[name] = line, cells
        else:
            yield from [*footer.values(), (line, cells)]
            footer = {}
        if word and not word["level"]:
            seen.add(name)
        above = cells
    for line, _ in footer.values():
        remark_total(f"{file}, line {line}")


def remark_total(where: str) -> None:
    remark(f"{where}: this row is left out, as it sums up others")
