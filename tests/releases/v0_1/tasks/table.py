"""Classification or regression on the rows of a table."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch
import torch.nn.functional as F
from pydantic import Field

from ..config import Section
from ..data.arrays import Arrays
from ..data.cache import cached
from ..data.sources import split_mask, split_source
from ..data.spreadsheets import write_rows
from ..run.console import say
from ..tables import encoding
from ..tables.columns import fit
from ..tables.reading import Table
from ..task import Mean, Task
from ..training.optimizers import build_optimizer
from ..utils import UserError


class TableTask(Task):
    class Config(Section):
        kind: Literal["auto", "classification", "regression"] = Field("auto", description="auto goes by the target.")
        ignore: list[str] = Field([], description="Columns to leave out: [a,b].")
        categorical: list[str] = Field([], description="Columns that hold categories, whatever they look like.")
        max_categories: int = Field(100, ge=1, description="How many values of a column get an input of their own.")
        prior: float = Field(
            1500, ge=0, description="Unless optim sets it, AdamW's weight decay is this over the rows."
        )

    prepared_from = ("data.target", "task.kind", "task.ignore", "task.categorical", "task.max_categories")

    def prepare(self) -> dict[str, Any]:
        data = self.config.data
        table = Table(data.path, [data.target])
        key = [table.key, self.config.seed, data.val_fraction, bool(data.val_path), self.config.task]
        rows = split_mask(self.config, "train", table.length)
        fitted = cached(key, lambda _: fit(table.chunks(rows), data.target, self.settings))[1]
        target = fitted["target"]
        kind = f"classification into {len(target['classes'])} classes" if "classes" in target else "regression"
        columns = f"{len(fitted['numeric'])} numeric and {len(fitted['categorical'])} categorical columns"
        say(f"{data.path}: {table.length:,} rows; {target['name']} from {columns}, as {kind}")
        _say_notes(table.notes + fitted.pop("notes"))
        return fitted | {"rows": int(rows.sum())}

    def build_model(self, **arguments: Any) -> Any:
        self.classes, self.width = self.assets["target"].get("classes"), encoding.one_hot_width(self.assets)
        self.outputs = len(self.classes) if self.classes else 1
        return super().build_model(in_features=encoding.in_features(self.assets), out_features=self.outputs)

    def dataset(self, split: str) -> Arrays:
        table = Table(path := split_source(self.config, split), [self.config.data.target])
        arrays, notes = encoding.encode(table, split_mask(self.config, split, table.length), self.assets)
        _say_notes(notes if path == self.config.data.path else table.notes + notes)
        return arrays

    def optimizers(self) -> list[torch.optim.Optimizer]:
        """A small table needs a strong decay not to be learnt by heart, and a large one needs next to none."""
        decay = {"weight_decay": self.settings.prior / self.assets["rows"]}
        is_adamw = self.config.optim["_target_"].endswith("AdamW")
        return [build_optimizer((decay if is_adamw else {}) | self.config.optim, self.parameters())]

    def forward(self, batch: dict[str, torch.Tensor]) -> dict[str, Mean]:
        output, target = self._outputs(batch), batch["target"]
        if self.classes:
            loss = F.cross_entropy(output, target, reduction="sum", ignore_index=encoding.UNSEEN)
            known = len(target) if self.training else (target != encoding.UNSEEN).sum()
            return {"loss": Mean(loss, known), "accuracy": Mean.of(output.detach().argmax(1) == target)}
        error = output.squeeze(1) - target
        in_units = error.detach() * self.assets["target"]["scale"]
        return {"loss": Mean.of(error.square()), "mse": Mean.of(in_units.square()), "mae": Mean.of(in_units.abs())}

    def _outputs(self, batch: dict[str, torch.Tensor]) -> torch.Tensor:
        output = self.model(matrix := encoding.to_matrix(batch, self.width)).float()
        if output.shape != (len(matrix), self.outputs):
            raise UserError(f"the model must return {(len(matrix), self.outputs)}, but returns {tuple(output.shape)}")
        return output

    def predict(self, source: str, output: Path) -> None:
        table = Table(source, encoding.input_names(self.assets))
        _say_notes(table.notes)
        write_rows(output, self._predicted_rows(table))

    def _predicted_rows(self, table: Table) -> Iterator[Any]:
        names: list[str] = []
        for chunk in table.chunks():
            if not names:
                if "prediction" in (names := chunk.cells.column_names):
                    raise UserError(f"{chunk.file} has a column named prediction already")
                yield [*names, "prediction"]
            inputs = Arrays(**encoding.encode_inputs(chunk, self.assets))
            if (unseen := (inputs.arrays.get("categories", np.zeros((1, 1))) == encoding.UNSEEN).any(1)).any():
                _say_notes([f"{chunk.where(unseen)}: this row and {unseen.sum() - 1} more have an unknown category"])
            batches = [inputs[rows] for rows in torch.arange(len(inputs)).split(self.config.train.batch_size)]
            predictions = [each for batch in batches for each in self._predictions(batch)]
            yield from zip(*(chunk.text(name).to_pylist() for name in names), predictions, strict=True)

    def _predictions(self, batch: dict[str, torch.Tensor]) -> list[Any]:
        output = self._outputs({name: each.to(self.device) for name, each in batch.items()}).cpu()
        if self.classes:
            return [self.classes[index] for index in output.argmax(1).tolist()]
        return (output.squeeze(1).double() * self.assets["target"]["scale"] + self.assets["target"]["mean"]).tolist()


def _say_notes(notes: list[str]) -> None:
    for note in notes:
        say(f"note: {note}")
