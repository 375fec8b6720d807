"""Decides from the training rows what each column is, and keeps what is needed to encode it."""

import math
import re
from collections import Counter
from collections.abc import Iterable
from typing import Any

import numpy as np
import pyarrow.compute as pc

from ..utils import UserError
from . import numbers
from .reading import Chunk

FEW, MAX_DISTINCT = 20, 5000
ID_NAME = re.compile(r"(?i:(^|[\W_])id|^(index|idx|row|#|unnamed.*|column 1))$|[a-z]I[dD]$")
DATE = r"^((\d{4}|\d\d?)[-/. ](\d\d?|\pL{3,9})[-/. ]|\pL{3,9} \d\d?, )(\d{4}|\d\d?)([ T].*)?$"


class Survey:
    """What one column holds, gathered chunk by chunk in bounded memory."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.rows = self.filled = self.count = self.words = self.dates = 0
        self.mean = self.squares = 0.0
        self.is_whole, self.has_codes, self.first_word = True, False, ""
        self.decimal, self.some_words = ".", set[str]()
        self.values: set[float] = set()
        self.texts: Counter[str] = Counter()

    def add(self, chunk: Chunk) -> None:
        cells, values = chunk.text(self.name), chunk.numbers(self.name)
        words = np.isnan(values) & ~numbers.is_missing(cells)
        self.rows, self.filled = self.rows + len(cells), self.filled + int(np.asarray(pc.not_equal(cells, "")).sum())
        self.decimal = chunk.decimal(self.name)
        if words.any():
            self.some_words.update(pc.unique(cells.filter(words))[:4].to_pylist())
            self.words += int(words.sum())
            self.dates += int(numbers.matches(cells, DATE).sum())
            self.has_codes |= bool(numbers.matches(cells, r"^0\d+$").any())
            self.first_word = self.first_word or not_a_number(chunk, self.name, words)
        if len(values := values[~np.isnan(values)]):
            shift, count = values.mean() - self.mean, self.count + len(values)
            self.squares += values.var() * len(values) + shift**2 * self.count * len(values) / count
            self.mean, self.count = self.mean + shift * len(values) / count, count
            self.is_whole &= bool((values == values.round()).all())
            if len(self.values) <= MAX_DISTINCT:
                self.values.update(values.tolist())
        if len(self.texts) <= MAX_DISTINCT:
            counts = pc.value_counts(cells)
            self.texts.update(dict(zip(counts.field(0).to_pylist(), counts.field(1).to_pylist(), strict=True)))

    def is_numeric(self, advice: str) -> bool:
        """Many different numbers with a few stray words among them are a mistake, not categories."""
        are_strays = self.words <= self.count / 10 or (self.words < self.count and len(self.some_words) < 4)
        if self.words and are_strays and len(self.values) > FEW and not self.has_codes:
            raise UserError(f"{self.first_word}. Correct it, or {advice}")
        return self.count > 0 and not self.words

    def scaling(self) -> dict[str, Any]:
        spread = math.sqrt(self.squares / self.count)
        if not math.isfinite(spread):
            raise UserError(f"the numbers in column {self.name} are too large")
        scale = spread if len(self.values) > 1 else 1.0
        return {"name": self.name, "mean": self.mean, "scale": scale, "decimal": self.decimal}


def not_a_number(chunk: Chunk, name: str, rows: np.ndarray) -> str:
    cell = chunk.text(name)[int(rows.argmax())].as_py()
    return f"{chunk.where(rows)}: column {name} holds numbers, but this cell is {cell[:40]!r}"


def fit(chunks: Iterable[Chunk], target: str, settings: Any) -> dict[str, Any]:
    """The encoding, as JSON: `numeric` and `categorical` inputs, the `target`, and `notes` for the user."""
    surveys: dict[str, Survey] = {}
    for chunk in chunks:
        if not surveys:
            target = chunk.name_of(target)
            ignored, forced = ({*map(chunk.name_of, names)} for names in (settings.ignore, settings.categorical))
            surveys = {name: Survey(name) for name in chunk.cells.column_names if name not in ignored - {target}}
        for survey in surveys.values():
            survey.add(chunk)

    encoding: dict[str, Any] = {"target": _fit_target(surveys.pop(target), settings.kind)}
    encoding |= {"numeric": [], "categorical": [], "notes": []}
    spellings: dict[str, str] = {}
    for label in encoding["target"].get("classes", []):
        if isinstance(label, str) and (first := spellings.setdefault(label.casefold().rstrip("."), label)) != label:
            encoding["notes"].append(f"the labels {first!r} and {label!r} look alike, and count as two classes")
        elif str(label).casefold() in numbers.MISSING:
            encoding["notes"].append(f"the label {label!r} counts as a class; only an empty cell is no label")
    for name, survey in surveys.items():
        if 0 < survey.words < survey.count and name not in forced:
            encoding["notes"].append(f"{survey.first_word}, so the column is taken as text")
        is_id = bool(ID_NAME.search(name)) and survey.is_whole
        if name not in forced and not is_id and survey.is_numeric("name it in task.categorical or task.ignore"):
            encoding["numeric"].append(survey.scaling() | {"has_gaps": survey.count < survey.rows})
        elif name not in forced and (reason := _reason_to_leave_out(survey)):
            encoding["notes"].append(f"column {name} is left out: it {reason}")
        else:
            commonest = sorted(survey.texts, key=lambda text: (-survey.texts[text], text))[: settings.max_categories]
            encoding["categorical"].append({"name": name, "values": sorted(commonest)})
            if len(commonest) < len(survey.texts):
                encoding["notes"].append(f"column {name} keeps its {len(commonest)} commonest values")
    if not (encoding["numeric"] or encoding["categorical"]):
        raise UserError("; ".join([f"{chunk.file} has no column to predict {target} from", *encoding["notes"]]))
    return encoding


def _reason_to_leave_out(survey: Survey) -> str:
    if not survey.filled:
        return "is empty"
    if survey.dates > 0.9 * survey.filled:
        return "holds dates"
    return "looks like an id or free text" if len(survey.texts) > min(MAX_DISTINCT, max(5, survey.filled / 2)) else ""


def _fit_target(survey: Survey, kind: str) -> dict[str, Any]:
    name = survey.name
    is_numeric = survey.count > 0 and not survey.words
    if kind != "classification":
        is_numeric = survey.is_numeric("set task.kind=classification")
    if kind == "regression" and not is_numeric:
        raise UserError(f"task.kind is regression, but column {name} does not hold numbers")
    few = max(FEW, survey.count // 20 if name.lower() in ("label", "class") else 0)
    if is_numeric and (kind == "regression" or (kind == "auto" and (len(survey.values) > few or not survey.is_whole))):
        return survey.scaling()
    classes: list[Any] = sorted(survey.values) if is_numeric else sorted(survey.texts.keys() - {""})
    classes = [int(each) if is_numeric and each.is_integer() else each for each in classes]
    if len(classes) < 2:
        raise UserError(f"column {name} needs two classes or more in the training rows, but has {classes or 'none'}")
    if len(classes) > min(MAX_DISTINCT, max(FEW, survey.filled / 2)):
        raise UserError(f"column {name} holds neither a few classes nor plain numbers, but values like {classes[0]!r}")
    return {"name": name, "classes": classes}
