"""The cells of the sheet that holds a workbook's data."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from .cache import remark


def read_sheet(file: Path, count_known: Callable[[list[Any]], int], sample_rows: int) -> list[tuple[int, list[Any]]]:
    """Numbered rows of the sheet with most known names in a row. Of equals, the first visible one with numbers."""
    from python_calamine import CalamineWorkbook, SheetVisibleEnum

    book = CalamineWorkbook.from_path(file)
    visible = {sheet.name for sheet in book.sheets_metadata if sheet.visible == SheetVisibleEnum.Visible}

    def merit(sheet: Any) -> tuple[int, bool, bool]:
        rows = sheet.to_python(nrows=sample_rows)
        has_numbers = any(type(cell) in (int, float) for row in rows for cell in row)
        return max(map(count_known, rows)), sheet.name in visible, has_numbers

    filled = (sheet for sheet in map(book.get_sheet_by_name, book.sheet_names) if sheet.start)
    sheet: Any = max(filled, key=merit, default=None)
    if sheet is None:
        return []
    if len(book.sheet_names) > 1:
        remark(f"{file} has {len(book.sheet_names)} sheets, and only {sheet.name!r} is read")
    rows = [list(map(_whole_as_int, row)) for row in sheet.to_python()]
    top, left = sheet.start
    for (first, column), (last, _) in sheet.merged_cell_ranges or []:
        if first >= top and left <= column < left + len(rows[0]):
            for row in rows[first - top : last - top + 1]:  # a merged cell counts in each of its rows
                row[column - left] = rows[first - top][column - left]
    return list(enumerate(rows, top + 1))


def _whole_as_int(cell: Any) -> Any:
    return int(cell) if type(cell) is float and cell.is_integer() else cell
