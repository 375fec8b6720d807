"""Numbers in text cells, with a decimal point or a decimal comma, and perhaps a currency or a percent sign."""

from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

# These mean "missing" only in a column of numbers. Elsewhere text stays text.
MISSING = ["", "na", "n/a", "#n/a", "nan", "null", "none", "?", "-", ".", "inf", "-inf"]
MISSING += ["<na>", "n.a.", "\\n", "--", "..", "–", "—"]
MISSING += ["#div/0!", "#value!", "#ref!", "#name?", "#num!", "#null!"]  # a spreadsheet's errors
SPACERS = " '’\u00a0\u202f"  # between thousands, as the other mark may be
UNIT = r"(?:[A-Z]{0,2}\p{Sc}|%|USD|EUR|GBP|CHF|JPY|CNY|INR|CAD|AUD|SEK|kr\.?|zł|Kč)"
SPACE = "[ \u00a0\u202f]*"
INDIAN = r"|[1-9]\d?(,\d\d)+,\d\d\d"  # 2,10,000
WITH_A_MARK = rf"\d[\d.,{SPACERS}]*[.,]\d+"


def matches(cells: Any, pattern: str) -> np.ndarray:
    return np.asarray(pc.match_substring_regex(cells, pattern))


def is_missing(cells: Any) -> np.ndarray:
    return np.asarray(pc.is_in(pc.utf8_lower(cells), pa.array(MISSING)))


def parse(cells: Any) -> tuple[np.ndarray, np.ndarray]:
    """The cells as read with a decimal point, and with a decimal comma. NaN where that gives no number."""
    if matches(cells, UNIT).any():
        cells = pc.replace_substring_regex(cells, rf"^\p{{Sc}}{SPACE}-$|^-{SPACE}\p{{Sc}}$", "0")  # in accounts
        cells = pc.replace_substring_regex(
            cells, rf"^\(({UNIT}.*|.*{UNIT})\)$", r"-\1"
        )  # a negative amount, in accounts
        cells = pc.replace_substring_regex(cells, rf"^([-+−]?){UNIT}{SPACE}|{SPACE}{UNIT}$", r"\1")
    if matches(cells, r"[-)]$").any():  # without a unit, only a mark tells it from a grade such as 2-
        cells = pc.replace_substring_regex(cells, rf"^(?:\(({WITH_A_MARK})\)|({WITH_A_MARK})-)$", r"-\1\2")
    return _parse(cells, ".", ","), _parse(cells, ",", ".")


def _parse(cells: Any, mark: str, other: str) -> np.ndarray:
    grouped = rf"[1-9]\d?\d?([{other}{SPACERS}]\d\d\d)+" + (INDIAN if mark == "." else "")
    whole = rf"0|[1-9]\d*|{grouped}"  # a leading zero, as in 007, makes a code
    fits = matches(cells, rf"^[-+−]?(({whole})([{mark}]\d*)?|[{mark}]\d+)([eE][-+]?\d+)?$")
    plain = pc.replace_substring_regex(cells.filter(fits), f"[{other}{SPACERS}]", "")
    plain = pc.replace_substring(pc.replace_substring(plain, ",", "."), "−", "-")
    values = np.full(len(cells), np.nan)
    values[fits] = pc.cast(plain, pa.float64())
    return np.where(np.isinf(values), np.nan, values)
