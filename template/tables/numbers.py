"""Numbers in text cells, with a decimal point or a decimal comma."""

from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

# These mean "missing" only in a column of numbers. Elsewhere text stays text.
MISSING = ["", "na", "n/a", "#n/a", "nan", "null", "none", "?", "-", ".", "inf", "-inf"]
OTHER_MARK = {".": ",", ",": "."}
SPACERS = " '\u00a0\u202f"  # between thousands, as the other mark may be


def matches(cells: Any, pattern: str) -> np.ndarray:
    return np.asarray(pc.match_substring_regex(cells, pattern))


def is_number(cells: Any, decimal: str) -> np.ndarray:
    """A leading zero, as in 007, makes a code rather than a number."""
    whole = rf"0|[1-9]\d*|[1-9]\d?\d?([{OTHER_MARK[decimal]}{SPACERS}]\d\d\d)+"
    return matches(cells, rf"^[-+−]?(({whole})([{decimal}]\d*)?|[{decimal}]\d+)([eE][-+]?\d+)?$")


def is_missing(cells: Any) -> np.ndarray:
    return np.asarray(pc.is_in(pc.utf8_lower(cells), pa.array(MISSING)))


def proves(cells: Any, decimal: str) -> bool:
    """Whether some cell is a number only with this decimal mark: 1,5 is, but 1,500 is not."""
    marked = pc.filter(cells, pc.match_substring(cells, decimal))
    return bool((is_number(marked, decimal) & ~is_number(marked, OTHER_MARK[decimal])).any())


def parse(cells: Any, decimal: str) -> np.ndarray:
    """NaN for a cell that is not a number."""
    plain = pc.replace_substring_regex(cells, f"[{OTHER_MARK[decimal]}{SPACERS}]", "")
    plain = pc.replace_substring(pc.replace_substring(plain, ",", "."), "−", "-")
    values = pc.cast(pc.if_else(is_number(cells, decimal), plain, "nan"), pa.float64())
    return np.nan_to_num(np.asarray(values), nan=np.nan, posinf=np.nan, neginf=np.nan)
