"""Applies a fitted encoding: text cells to arrays, and a batch of those to the model's float matrix."""

import itertools
import unicodedata
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch

from ..data.datasets import Arrays
from ..data.hold_out import digest_of
from ..errors import UserError
from ..files import digest
from ..readers.cache import cached
from ..readers.grids import fold
from ..readers.labels import without_case
from . import numbers
from .reading import Chunk, Table
from .surveys import not_a_number

UNSEEN = -1
FAR_RANGES = 20  # as when 0.38 comes as 38
MAX_SPREADS = 100  # one wild cell must not overflow the model
SPELLINGS = {
    r"^(?:True|TRUE)$": "true",
    r"^(?:False|FALSE)$": "false",
    r"^(-?\d+)\.0$": r"\1",
    r"^(\d{4}-\d\d-\d\d)(?:[ T]00:00:00|[ T](\d\d:\d\d:\d\d))(?:\.0+)?$": r"\1\2",
}


def input_names(encoding: dict[str, Any]) -> list[str]:
    return [column["name"] for column in encoding["numeric"] + encoding["categorical"]]


def decimal_marks(encoding: dict[str, Any]) -> dict[str, str | None]:
    """Returns that of each input, or None if it holds categories."""
    return {column["name"]: column.get("decimal") for column in encoding["numeric"] + encoding["categorical"]}


def one_hot_width(encoding: dict[str, Any]) -> int:
    return sum(len(column["values"]) for column in encoding["categorical"])


def in_features(encoding: dict[str, Any]) -> int:
    return sum(1 + column["has_gaps"] for column in encoding["numeric"]) + one_hot_width(encoding)


def to_matrix(batch: dict[str, torch.Tensor], width: int) -> torch.Tensor:
    """Categories become one-hot only here, a batch at a time. An unseen one is all zeros."""
    if not width:
        return batch["numbers"]
    places = batch["categories"].long()
    one_hot = torch.zeros(len(places), width + 1, device=places.device).scatter_(1, places + 1, 1.0)[:, 1:]
    return torch.cat([batch["numbers"], one_hot], 1) if "numbers" in batch else one_hot


def encode_inputs(chunk: Chunk, encoding: dict[str, Any]) -> dict[str, np.ndarray]:
    """A missing number becomes the mean, with a flag beside it if training had such gaps."""
    arrays, places, offset = {}, [], 0
    if columns := encoding["numeric"]:
        values = _scaled(chunk, columns, encoding).clip(-MAX_SPREADS, MAX_SPREADS)
        with_flags = np.stack([np.nan_to_num(values), np.isnan(values)], 2).astype(np.float32)
        arrays["numbers"] = with_flags[:, np.array([(True, column["has_gaps"]) for column in columns])]
    for column in encoding["categorical"]:
        index = _index_of_text(chunk.text(column["name"]), column["values"])
        places.append(np.where(index == UNSEEN, UNSEEN, index + offset))
        offset += len(column["values"])
    return arrays | ({"categories": np.stack(places, 1).astype(np.int32)} if places else {})


def unlike_training(chunk: Chunk, inputs: dict[str, np.ndarray], encoding: dict[str, Any]) -> dict[str, np.ndarray]:
    """Masks of the rows whose inputs the model cannot know, under the words for a note. Each names a first column."""
    found = {}
    if "categories" in inputs and (unseen := inputs["categories"] == UNSEEN).any():
        name = encoding["categorical"][unseen.any(0).argmax()]["name"]
        found[f"have a category in {name} that training never saw, or left out as rare"] = unseen.any(1)
    if columns := encoding["numeric"]:
        limits = [FAR_RANGES * max(column.get("range", np.inf) / column["scale"], 1) for column in columns]
        if (far := np.abs(_scaled(chunk, columns, encoding)) > limits).any():
            found[f"have a number in {columns[far.any(0).argmax()]['name']} far outside those of training"] = far.any(1)
    return found


def encode_target(chunk: Chunk, encoding: dict[str, Any]) -> tuple[np.ndarray, np.ndarray]:
    """The values or class numbers, and which rows have none."""
    if "classes" not in (target := encoding["target"]):
        values = _scaled(chunk, [target], encoding)[:, 0]
        return values.astype(np.float32), np.isnan(values)
    cells, classes = chunk.text(target["name"]), target["classes"]
    if not isinstance(classes[0], str):
        values = chunk.numbers(target["name"], as_shares="percent_as_share" in encoding)[:, 0]
        return _index(pa.array(values + 0.0), list(map(float, classes))), numbers.is_missing(cells)
    index = _index_of_text(cells, classes)
    if target.get("ignores_case") and (is_unseen := index == UNSEEN).any():
        others = pa.array(list(map(without_case, cells.filter(is_unseen).to_pylist())))
        index[is_unseen] = _index(others, list(map(without_case, classes)))
    return index, np.asarray(pc.is_in(cells, pa.array(target.get("gaps", [""]))))


def input_digests(table: Table, encoding: dict[str, Any]) -> np.ndarray:
    """Returns what `split_mask` takes: a number for each row, from its cells in the columns of `find_inputs`."""
    inputs = encoding.get("inputs") or decimal_marks(encoding)  # runs up to format 3 have only the latter
    numeric = {name: mark for name in sorted(inputs, key=fold) if (mark := inputs[name])}

    def of_chunk(chunk: Chunk) -> Iterator[int]:
        parts: list[Any] = [
            _plainly(chunk.text(name)).to_pylist() for name in sorted(inputs.keys() - numeric, key=fold)
        ]
        if numeric:
            values = chunk.numbers(*numeric, usual_marks=list(numeric.values()))
            parts.append(map(np.ndarray.tobytes, np.nan_to_num(values, nan=np.inf) + 0.0))
        return map(digest_of, zip(*parts, strict=True))

    def fill(folder: Path) -> None:
        np.save(
            folder / "digests", np.fromiter(itertools.chain.from_iterable(map(of_chunk, table.chunks())), np.uint64)
        )

    return np.load(cached([table.key, inputs], fill)[0] / "digests.npy")


def encode(table: Table, rows: np.ndarray, encoding: dict[str, Any]) -> tuple[Arrays, list[str]]:
    """The rows of the mask as memory-mapped arrays, and notes for the user."""

    def fill(folder: Path) -> dict[str, Any]:
        shapes, counts, firsts = {}, Counter[str](), dict[str, str]()
        for chunk in table.chunks(rows):
            target, absent = encode_target(chunk, encoding)
            inputs = encode_inputs(chunk, encoding)
            for name, array in (inputs | {"target": target}).items():
                shapes[name] = (array.dtype.name, array.shape[1:])
                with (folder / name).open("ab") as file:
                    file.write(array[~absent].tobytes())
            odd = {what: mask & ~absent for what, mask in unlike_training(chunk, inputs, encoding).items()}
            odd["are left out for lack of a target"] = absent
            if "classes" in encoding["target"]:
                odd["count as wrong, since training never saw their label"] = ~absent & (target == UNSEEN)
            for what, mask in odd.items():
                if mask.any():
                    counts[what] += int(mask.sum())
                    firsts.setdefault(what, chunk.where(mask))
        if not (folder / "target").stat().st_size:
            raise UserError(f"{table.path}: no row of this split has a value in {encoding['target']['name']}")
        notes = [
            f"{firsts[what]}: from here on, {count:,} of {rows.sum():,} rows {what}" for what, count in counts.items()
        ]
        return {"shapes": shapes, "notes": notes}

    folder, found = cached([table.key, digest(np.packbits(rows).tobytes()), encoding], fill)
    shapes = found["shapes"].items()
    arrays = {name: np.memmap(folder / name, kind, "r").reshape(-1, *shape) for name, (kind, shape) in shapes}
    return Arrays(**arrays), found["notes"]


def _scaled(chunk: Chunk, columns: list[dict[str, Any]], encoding: dict[str, Any]) -> np.ndarray:
    names, marks, means, scales = ([column[key] for column in columns] for key in ("name", "decimal", "mean", "scale"))
    values = chunk.numbers(*names, usual_marks=marks, as_shares="percent_as_share" in encoding)
    if (words := chunk.words(names, values)).any():
        column = int(words.any(0).argmax())
        raise UserError(not_a_number(chunk, names[column], words[:, column]))
    return (values - means) / scales


def _index_of_text(cells: Any, known: list[str]) -> np.ndarray:
    index = _index(cells, known)
    if (index == UNSEEN).any():
        spellings = _plainly(pa.array([unicodedata.normalize("NFC", value) for value in known])).to_pylist()
        index = np.where(index == UNSEEN, _index(_plainly(cells), spellings), index)
    return index


def _plainly(text: Any) -> Any:
    """One spelling of what programs write in several ways."""
    for pattern, plain in SPELLINGS.items():
        text = pc.replace_substring_regex(text, pattern, plain)
    return text


def _index(cells: Any, known: list[Any]) -> np.ndarray:
    return np.asarray(pc.index_in(cells, pa.array(known)).fill_null(UNSEEN)).astype(np.int64)
