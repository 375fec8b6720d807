"""Rows that sum up other rows, as spreadsheets add them."""

import re
from collections.abc import Iterable, Iterator
from pathlib import Path

from .cache import remark
from .grids import Row

TOTAL = re.compile(
    r"(?i)((?P<level>grand|sub)[ -]?)?(totals?|sum|summe|gesamt|totale|totaal|mean|average):?|(?P<group>.+) total"
)


def without_totals(file: Path, rows: Iterable[Row]) -> Iterator[Row]:
    """Leaves out subtotals, and last rows whose first word is one such as Total, unless that is a category."""
    seen: set[str] = set()
    doubtful: dict[str, int] = {}  # the line of each such word that was kept, and has come only once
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
            doubtful |= {kept: its_line for kept, (its_line, _) in footer.items()}
            doubtful.pop(name, None)
            footer = {}
        if word and not word["level"]:
            seen.add(name)
        above = cells
    for line, _ in footer.values():
        remark_total(f"{file}, line {line}")
    for name, line in doubtful.items():
        remark(f"{file}, line {line}: this row is kept, as others follow it. If {name!r} sums up others, delete it")


def remark_total(where: str) -> None:
    remark(f"{where}: this row is left out, as it sums up others")
