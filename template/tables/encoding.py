"""Applies a fitted encoding: text cells to arrays, and a batch of those to the model's float matrix."""

from collections import Counter
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch

from ..data.arrays import Arrays
from ..data.cache import cached, digest
from ..utils import UserError
from . import numbers
from .columns import not_a_number
from .reading import Chunk, Table

UNSEEN = -1
MAX_SPREADS = 100  # one wild cell must not overflow the model


def input_names(encoding: dict[str, Any]) -> list[str]:
    return [column["name"] for column in encoding["numeric"] + encoding["categorical"]]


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
    scaled, places, offset = [], [], 0
    for column in encoding["numeric"]:
        values = _scaled(chunk, column).clip(-MAX_SPREADS, MAX_SPREADS)
        scaled += [np.nan_to_num(values), np.isnan(values)][: 1 + column["has_gaps"]]
    for column in encoding["categorical"]:
        index = _index(chunk.text(column["name"]), column["values"])
        places.append(np.where(index == UNSEEN, UNSEEN, index + offset))
        offset += len(column["values"])
    arrays = {"numbers": (scaled, np.float32), "categories": (places, np.int32)}
    return {name: np.stack(columns, 1).astype(kind) for name, (columns, kind) in arrays.items() if columns}


def encode_target(chunk: Chunk, target: dict[str, Any]) -> tuple[np.ndarray, np.ndarray]:
    """The values or class numbers, and which rows have none."""
    if "classes" not in target:
        values = _scaled(chunk, target)
        return values.astype(np.float32), np.isnan(values)
    cells = chunk.text(target["name"])
    if isinstance(target["classes"][0], str):
        return _index(cells, target["classes"]), np.asarray(pc.equal(cells, ""))
    classes = [float(each) for each in target["classes"]]
    return _index(pa.array(chunk.numbers(target["name"]) + 0.0), classes), numbers.is_missing(cells)


def encode(table: Table, rows: np.ndarray, encoding: dict[str, Any]) -> tuple[Arrays, list[str]]:
    """The rows of the mask as memory-mapped arrays, and notes for the user."""

    def fill(folder: Path) -> dict[str, Any]:
        shapes, counts, firsts = {}, Counter[str](), dict[str, str]()
        for chunk in table.chunks(rows):
            target, absent = encode_target(chunk, encoding["target"])
            for name, array in (encode_inputs(chunk, encoding) | {"target": target}).items():
                shapes[name] = (array.dtype.name, array.shape[1:])
                with (folder / name).open("ab") as file:
                    file.write(array[~absent].tobytes())
            odd = {"are left out for lack of a target": absent}
            if "classes" in encoding["target"]:
                odd["count as wrong, since training never saw their label"] = ~absent & (target == UNSEEN)
            for what, mask in odd.items():
                if mask.any():
                    counts[what] += int(mask.sum())
                    firsts.setdefault(what, chunk.where(mask))
        if not (folder / "target").stat().st_size:
            raise UserError(f"{table.path}: no row of this split has a value in {encoding['target']['name']}")
        notes = [f"{firsts[what]}: this row and {count - 1} more {what}" for what, count in counts.items()]
        return {"shapes": shapes, "notes": notes}

    folder, found = cached([table.key, digest(np.packbits(rows).tobytes()), encoding], fill)
    shapes = found["shapes"].items()
    arrays = {name: np.memmap(folder / name, kind, "r").reshape(-1, *shape) for name, (kind, shape) in shapes}
    return Arrays(**arrays), found["notes"]


def _scaled(chunk: Chunk, column: dict[str, Any]) -> np.ndarray:
    values = chunk.numbers(column["name"], column["decimal"])
    if (words := np.isnan(values) & ~numbers.is_missing(chunk.text(column["name"]))).any():
        raise UserError(not_a_number(chunk, column["name"], words))
    return (values - column["mean"]) / column["scale"]


def _index(cells: Any, known: list[Any]) -> np.ndarray:
    return np.asarray(pc.index_in(cells, pa.array(known)).fill_null(UNSEEN)).astype(np.int64)
