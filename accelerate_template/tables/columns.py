"""Decides from the training rows what each column is, and keeps what is needed to encode it."""

import re
from collections.abc import Iterable
from typing import Any

from ..errors import UserError
from ..readers.grids import fold
from ..readers.labels import find_classes
from . import numbers
from .encoding import decimal_marks
from .reading import Chunk
from .surveys import Cells, Column, Numbers

FEW, MAX_CLASSES, MAX_CATEGORIES = 20, 10_000, 5000
ROW_NUMBER = r"index|idx|row|#|unnamed.*|column 1|__index_level_\d+__|no\.|s[lr]?\.? ?no\.?"
ID_NAME = re.compile(rf"(?i:(^|[\W_]|customer|user|order|product|patient)id|^id[\W_].*|^({ROW_NUMBER}))$|[a-z]I[dD]$")
WITH_A_UNIT = re.compile(r"-?\d[\d.,]* ?[^\d\s.,]{1,6}")


def fit(chunks: Iterable[Chunk], target: str, settings: Any) -> dict[str, Any]:
    """The encoding, as JSON: `numeric` and `categorical` inputs, the `target`, and `notes` for the user."""
    chunks = list(chunks)
    found, notes = _survey(chunks, target, settings), list[str]()
    fitted = _fit_target(Cells(chunks, found.names[0]), found, settings.kind, notes)
    return {"target": fitted, **_fit_inputs(chunks, found, settings, notes), "percent_as_share": True, "notes": notes}


def find_inputs(chunks: Iterable[Chunk], target: str, settings: Any) -> dict[str, str | None]:
    """Returns the columns that a model would see, each with its decimal mark, or None if it holds categories."""
    chunks = list(chunks)
    return decimal_marks(_fit_inputs(chunks, _survey(chunks, target, settings), settings, []))


def _survey(chunks: list[Chunk], target: str, settings: Any) -> Numbers:
    (target,), ignored = _as_spelt(chunks[0], [target]), _as_spelt(chunks[0], settings.ignore)
    return Numbers(chunks, [target, *(name for name in chunks[0].names if name != target and name not in ignored)])


def _as_spelt(chunk: Chunk, names: list[str]) -> list[str]:
    return [chunk.names[place] for place in chunk.columns(names)]


def _fit_inputs(chunks: list[Chunk], found: Numbers, settings: Any, notes: list[str]) -> dict[str, Any]:
    first, (target, *inputs) = chunks[0], found.names
    forced, copies = _as_spelt(first, settings.categorical), set(found.copies())
    later = {fold(name): name for chunk in chunks[1:] if chunk.names != first.names for name in chunk.names}
    lacking = sorted(later.keys() - set(map(fold, first.names)))
    notes += [f"column {later[name]} is left out: {first.file} lacks it" for name in lacking]
    numeric, categorical = [], []
    for name in inputs:
        column = found.column(name)
        is_id = bool(ID_NAME.search(name)) and column.is_whole
        if name in copies and name not in forced:
            notes.append(f"column {name} is left out: it is a copy of the target")
        elif column.numbers and not (column.words or is_id or name in forced):
            numeric.append(found.scaling(name) | {"has_gaps": column.numbers < found.rows})
        elif name not in forced and not column.filled:
            notes.append(f"column {name} is left out: it is empty")
        elif values := _categories(Cells(chunks, name), column, name in forced, is_id, settings.max_categories, notes):
            categorical.append({"name": name, "values": values})
    if not (numeric or categorical):
        raise UserError("; ".join([f"{first.file} has no column to predict {target} from", *notes[:5]]))
    notes += [f"column {name} mixes the units {' and '.join(units)}" for name, units in found.mixed_units().items()]
    return {"numeric": numeric, "categorical": categorical}


def _categories(cells: Cells, column: Column, is_forced: bool, is_id: bool, most: int, notes: list[str]) -> list[str]:
    """The values that get an input. None if the column is left out."""
    commonest = sorted(cells.counts, key=lambda text: (-cells.counts[text], text))[:most]
    if not is_forced:
        if not is_id:
            _refuse_stray_words(cells, column, "name it in task.categorical or task.ignore")
        if 0 < column.words < column.numbers:
            notes.append(f"{cells.first_word}, so the column is taken as text")
        if len(commonest) > FEW and all(map(WITH_A_UNIT.fullmatch, filter(None, commonest))):
            notes.append(f"column {cells.name} seems to hold numbers with a unit, which count as text: remove the unit")
        are_common = sum(cells.counts[text] for text in commonest) > column.filled / 10
        too_many = len(cells.counts) > max(5, column.filled / 2) or (
            len(cells.counts) > MAX_CATEGORIES and not are_common
        )
        if too_many or cells.dates > 0.9 * column.filled:
            reason = "holds dates" if cells.dates > 0.9 * column.filled else "looks like an id or free text"
            notes.append(f"column {cells.name} is left out: it {reason}")
            return []
    if len(commonest) < len(cells.counts):
        notes.append(f"column {cells.name} keeps its {len(commonest)} commonest values")
    notes += _look_alikes(commonest, f"in column {cells.name}, the values", "categories")
    return sorted(commonest)


def _refuse_stray_words(cells: Cells, column: Column, advice: str) -> None:
    """Many different numbers with a few stray words among them are a mistake, not categories."""
    are_strays = column.words <= column.numbers / 10 or (column.words < column.numbers and len(cells.some_words) < 4)
    if column.words and are_strays and len(cells.values) > FEW and not cells.has_codes:
        raise UserError(f"{cells.first_word}. Correct it, or {advice}")


def _look_alikes(values: list[Any], what: str, kind: str) -> list[str]:
    spellings: dict[str, str] = {}
    pairs = [(spellings.setdefault(re.sub(r"[\s.]+", "", str(value).casefold()), value), value) for value in values]
    alike = [(first, other) for first, other in pairs if first != other and re.search(r"[^\W\d]", str(other))]
    return [f"{what} {first!r} and {other!r} look alike, and count as two {kind}" for first, other in alike[:3]]


def _are_labels_as_written(cells: Cells, column: Column, kind: str) -> bool:
    """Tells whether reading a target as numbers would lose something, as with the sections 3.1 and 3.10."""
    written = {text.removesuffix(".0") for text in cells.counts if text.lower() not in numbers.MISSING}
    if column.is_whole or not (padded := {text for text in written if re.fullmatch(r"\d+\.\d*[1-9]0+", text)}):
        return False
    return kind == "classification" or (len(written) <= FEW and any(text.rstrip("0") in written for text in padded))


def _fit_target(cells: Cells, found: Numbers, kind: str, notes: list[str]) -> dict[str, Any]:
    name, column = cells.name, found.column(cells.name)
    is_numeric = column.numbers > 0 and not column.words
    if kind != "classification":
        _refuse_stray_words(cells, column, "set task.kind=classification")
    if kind == "regression" and not is_numeric:
        raise UserError(f"task.kind is regression, but column {name} does not hold numbers")
    if is_numeric and kind != "regression" and _are_labels_as_written(cells, column, kind):
        notes.append(f"column {name} holds classes, which are told apart as they are written")
        is_numeric = False
    few = max(FEW, column.numbers // 20 if name.lower() in ("label", "class") else 0)
    if is_numeric and (kind == "regression" or (kind == "auto" and (len(cells.values) > few or not column.is_whole))):
        if kind == "auto" and column.is_whole and len(cells.values) <= column.numbers / 2:
            notes.append(f"column {name} is taken as a number. If it holds classes, set task.kind=classification")
        return found.scaling(name)
    classes: list[Any] = [int(label) if label.is_integer() else label for label in sorted(cells.values)]
    spelling = {}
    if not is_numeric:
        classes, gaps = find_classes(cells.counts, ignores_case=kind == "auto")
        spelling = {"gaps": gaps, "ignores_case": kind == "auto"}
    if len(classes) < 2:
        raise UserError(f"column {name} needs two classes or more in the training rows, but has {classes or 'none'}")
    if len(classes) > MAX_CLASSES:
        raise UserError(f"column {name} has more than the limit of {MAX_CLASSES:,} classes")
    if kind == "auto" and len(classes) > max(FEW, column.filled / 2):
        problem = f"column {name} holds neither a few classes nor plain numbers, but values like {classes[0]!r}"
        raise UserError(f"{problem}. If these are classes, set task.kind=classification")
    notes += _look_alikes(classes, "the labels", "classes")
    missing = [label for label in classes if str(label).casefold() in numbers.MISSING]
    notes += [f"the label {label!r} counts as a class. For no label, leave the cell empty" for label in missing]
    return {"name": name, "classes": classes, **spelling}
