"""Gets examples out of a dataset with an index, as quickly as its kind allows.

An example that draws random numbers is fetched under a seed of its own, and so is the same on any processes.
"""

import functools
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from torch.utils.data import Subset, TensorDataset, default_collate

from ..errors import cause_of
from .datasets import Arrays, Batched
from .seeds import generator_states

OF_AN_EXAMPLE = "the example at index"  # in what is said of one that raised, also from a worker


class Bad:
    """Stands for an example that raised, and may be left out."""

    def __init__(self, name: str, error: Exception) -> None:
        self.name, self.cause = name, f"{type(error).__name__}: {cause_of(error)}"[:300]


def or_bad(get: Callable[[], Any], name: Callable[[], str], may_leave_out: bool) -> Any:
    try:
        return get()
    except Exception as error:
        if may_leave_out:
            return Bad(name(), error)
        error.add_note(f"It came from {name()}.")
        raise


class Fetch:
    """For one dataset, or those that a stream of draws gives. `seed` seeds the generators for a place."""

    def __init__(self, name: str, seed: Callable[[int], None], may_leave_out: bool) -> None:
        self.name, self.seed, self.may_leave_out = name, seed, may_leave_out
        self._has_drawn = False
        self._without_transform: tuple[Any, Any] = None, None

    def stacked(self, dataset: Any, indices: np.ndarray, last_place: int) -> Any:
        """Returns the batch that torch's collate would make, or None if the dataset cannot give that at once."""
        dataset, indices = _unwrapped(dataset, indices)
        with suppress(Exception):  # `examples` will name the one that raises
            if isinstance(dataset, Batched):
                if type(dataset) is not Arrays:  # which draws nothing
                    self.seed(last_place)
                return dataset[indices]
            if type(dataset) is TensorDataset:
                return [
                    tensor.index_select(0, torch.from_numpy(indices).to(tensor.device)) for tensor in dataset.tensors
                ]
            if _is_arrow(dataset) and dataset.format["type"] in (None, "torch", "numpy"):
                return {name: _stacked_column(column) for name, column in dataset[indices.tolist()].items()}
        return None

    def examples(self, dataset: Any, indices: np.ndarray, places: Sequence[int]) -> list[Any]:
        """Leaves the generators as the last example would. Seeds are slow, so it first tries without them."""
        inner, inner_indices = _unwrapped(dataset, indices)
        if not self._has_drawn:
            self.seed(places[-1])
            before = None if type(inner) in (list, Arrays, TensorDataset) else generator_states()
            with suppress(Exception):
                found = _all_at_once(inner, inner_indices.tolist())
                self._has_drawn = before is not None and before != generator_states()
                if not self._has_drawn:
                    return found
        get, found = self._one_at_a_time(inner, inner_indices.tolist()), []
        for row, place in enumerate(places):
            self.seed(place)
            found.append(
                or_bad(functools.partial(get, row), functools.partial(self._name, indices[row]), self.may_leave_out)
            )
        return found

    def _name(self, index: int) -> str:
        return f"{OF_AN_EXAMPLE} {index} of the {self.name} data"

    def _one_at_a_time(self, dataset: Any, indices: list[int]) -> Callable[[int], Any]:
        """Of a `datasets.Dataset` with a transform, the rows are still read at once."""
        form = dataset.format if _is_arrow(dataset) else {}
        if form.get("type") == "custom" and not form["output_all_columns"]:
            if self._without_transform[0] is not dataset:
                self._without_transform = dataset, dataset.with_format(None, form["columns"])
            with suppress(Exception):
                columns, transform = self._without_transform[1][indices], form["format_kwargs"]["transform"]

                def transformed(row: int) -> dict[str, Any]:
                    result = transform({name: column[row : row + 1] for name, column in columns.items()})
                    return {name: column[0] for name, column in result.items()}

                return transformed
        return lambda row: dataset[indices[row]]


def _unwrapped(dataset: Any, indices: np.ndarray) -> tuple[Any, np.ndarray]:
    while type(dataset) is Subset:
        chosen: Any = dataset.indices
        is_array = isinstance(chosen, np.ndarray | torch.Tensor)
        indices = np.asarray(chosen[indices] if is_array else [chosen[index] for index in indices.tolist()])
        dataset = dataset.dataset
    return dataset, indices


def _all_at_once(dataset: Any, indices: list[int]) -> list[Any]:
    """Takes `__getitems__` as torch's loader does, unless a subclass has changed only `__getitem__`."""
    getters = (vars(kind) for kind in type(dataset).__mro__ if vars(kind).keys() & {"__getitem__", "__getitems__"})
    found = dataset.__getitems__(indices) if dict(next(getters, {})).get("__getitems__") else None
    if type(found) is list and len(found) == len(indices):
        return found
    return [dataset[index] for index in indices]


def _is_arrow(dataset: object) -> bool:
    return type(dataset) is getattr(sys.modules.get("datasets"), "Dataset", None)


def _stacked_column(column: Any) -> Any:
    if isinstance(column, np.ndarray) and column.dtype.kind in "biuf":
        return torch.tensor(column)
    return column if isinstance(column, torch.Tensor) else default_collate(list(column))
