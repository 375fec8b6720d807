"""Which written labels are one class, and which are no label. It is the same for tables and for pictures."""

import re
from collections.abc import Mapping

from ..config.schema import Config
from ..errors import UserError

# How R, pandas, databases and spreadsheets write a gap.
GAPS = ["NA", "<NA>", "NaN", "nan", "\\N", "#N/A", "#DIV/0!", "#VALUE!", "#REF!", "#NAME?", "#NUM!", "#NULL!"]


def find_classes(counts: Mapping[str, int], ignores_case: bool) -> tuple[list[str], list[str]]:
    """Takes how often each label occurs. Returns the classes, each in its commonest spelling, and what is no label."""
    has_codes = any(label != "NA" and re.fullmatch("[A-Z]{2}", label) for label in counts)  # as in EU, NA, SA
    gaps = ["", *(gap for gap in GAPS if not (gap == "NA" and has_codes))]
    spellings: dict[str, str] = {}
    for label in sorted(counts.keys() - gaps, key=lambda label: (-counts[label], label)):
        spellings.setdefault(without_case(label) if ignores_case else label, label)
    return sorted(spellings.values()), gaps


def without_case(label: str) -> str:
    """A single letter keeps its case, as when the classes are those of handwriting."""
    return label if len(label) == 1 else label.lower()


def require_known_classes(config: Config, unknown: int) -> None:
    """Takes the count of training examples whose class the model has no output for, as under train.init_from."""
    if unknown and not config.hold_out.is_legacy:
        raise UserError(
            f"{config.data.path}: {unknown:,} training examples have a class that the trained weights lack, and could "
            "not learn. Leave them out, or start a new run without train.init_from"
        )
