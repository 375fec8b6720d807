"""Writes rows that a spreadsheet shows as they are, and does not run."""

import csv
import os
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from ..utils import UserError

FORMULA = re.compile(r"\s*[=+\-@]|[\t\r]")
NUMBER = re.compile(r"[-+]?[\d.,]*([eE][-+]?\d+)?%?")


def write_rows(output: Path, rows: Iterable[Iterable[Any]]) -> None:
    """CSV, or TSV if the name ends so. A cell that could be a formula gets an apostrophe in front.

    RAW_CELLS=1 in the environment leaves the cells as they are, for a program to read.
    """
    write = str if os.environ.get("RAW_CELLS") == "1" else _inert
    if output.suffix.lower() in (".json", ".jsonl", ".parquet", ".xlsx", ".xls"):
        raise UserError(f"rows are written as .csv or .tsv, not {output.suffix}")
    with output.open("w", newline="", encoding="utf-8") as file:
        writer = csv.writer(file, delimiter="\t" if output.suffix.lower() == ".tsv" else ",")
        writer.writerows([write(str(cell)) for cell in row] for row in rows)


def _inert(cell: str) -> str:
    return f"'{cell}" if FORMULA.match(cell) and not NUMBER.fullmatch(cell) else cell
