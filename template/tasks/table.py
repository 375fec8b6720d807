"""Classification or regression on the rows of a table."""

import itertools
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch
import torch.nn.functional as F
from pydantic import Field

from accelerate_template import (
    Arrays,
    Mean,
    Section,
    Task,
    UserError,
    build_optimizer,
    say_table,
    split_mask,
    split_source,
    write_rows,
)
from accelerate_template.readers.cache import cached, remark
from accelerate_template.readers.labels import require_known_classes
from accelerate_template.readers.totals import TOTAL
from accelerate_template.tables import encoding
from accelerate_template.tables.columns import find_inputs, fit
from accelerate_template.tables.noise import unexplained_share
from accelerate_template.tables.reading import Table

FEW_ROWS = 300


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
    eval_defaults = {"batch_size": 2048, "max_examples": 10_000}

    def prepare(self) -> dict[str, Any]:
        data = self.config.data
        table = Table(split_source(self.config, "train"), [data.target], with_totals=False, inner_totals=True)
        key = [table.key, data.target, self.config.task]
        inputs = cached([key, "inputs"], lambda _: find_inputs(table.chunks(), data.target, self.settings))[1]
        rows = split_mask(self.config, "train", encoding.input_digests(table, {"inputs": inputs}))
        key.append(np.packbits(rows).tobytes())
        fitted = cached(key, lambda _: fit(table.chunks(rows), data.target, self.settings))[1]
        _describe(table, fitted)
        count, noise = int(rows.sum()), 1.0
        if count < FEW_ROWS:  # the full decay would keep even a plain rule from being learnt
            arrays, _ = encoding.encode(table, rows, fitted)
            batch = arrays[np.arange(len(arrays))]
            share = unexplained_share(encoding.to_matrix(batch, encoding.one_hot_width(fitted)), batch["target"])
            noise = round(min(1, max(2 * share, count / FEW_ROWS)), 3)
        return fitted | {"rows": count, "noise": noise, "with_totals": False, "inputs": inputs}

    def build_model(self, **arguments: Any) -> Any:
        self.classes, self.width = self.assets["target"].get("classes"), encoding.one_hot_width(self.assets)
        self.outputs = len(self.classes) if self.classes else 1
        return super().build_model(in_features=encoding.in_features(self.assets), out_features=self.outputs)

    def dataset(self, split: str) -> Arrays:
        # Runs of earlier releases lack some of the assets.
        with_totals, inner_totals = self.assets.get("with_totals", True), "inputs" in self.assets
        table = Table(
            split_source(self.config, split), [self.config.data.target], with_totals, inner_totals=inner_totals
        )
        rows = split_mask(self.config, split, encoding.input_digests(table, self.assets))
        arrays, notes = encoding.encode(table, rows, self.assets)
        if split == "train" and self.classes:
            require_known_classes(self.config, int((arrays.arrays["target"] == encoding.UNSEEN).sum()))
        for note in notes:
            remark(note)
        return arrays

    def optimizers(self) -> list[torch.optim.Optimizer]:
        """A small, noisy table needs a strong decay not to be learnt by heart, and a large one needs next to none."""
        decay = {"weight_decay": self.settings.prior * self.assets.get("noise", 1) / self.assets["rows"]}
        is_adamw = self.config.optim["_target_"].endswith("AdamW")
        return [
            build_optimizer(
                (decay if is_adamw else {}) | self.config.optim, self.parameters(), self.config.train.decay_all
            )
        ]

    def forward(self, batch: dict[str, torch.Tensor]) -> dict[str, Mean]:
        output, target = self._outputs(batch), batch["target"]
        if self.classes:
            loss = F.cross_entropy(output, target, reduction="sum", ignore_index=encoding.UNSEEN)
            known = target.numel() if self.training else (target != encoding.UNSEEN).sum()
            return {"loss": Mean(loss, known), "accuracy": Mean.of(output.argmax(1) == target)}
        error = output.squeeze(1) - target
        in_units = error.detach() * self.assets["target"]["scale"]
        return {"loss": Mean.of(error.square()), "mse": Mean.of(in_units.square()), "mae": Mean.of(in_units.abs())}

    def _outputs(self, batch: dict[str, torch.Tensor]) -> torch.Tensor:
        output = self.model(matrix := encoding.to_matrix(batch, self.width)).float()
        if output.shape != (expected := (matrix.shape[0], self.outputs)):
            raise UserError(f"the model must return {expected}, but returns {tuple(output.shape)}")
        return output

    def predict(self, source: str, output: Path) -> None:
        known = [value for column in self.assets["categorical"] for value in column["values"]] + (self.classes or [])
        with_totals = any(TOTAL.fullmatch(str(value)) for value in known)  # such as the grade Average
        table = Table(source, encoding.input_names(self.assets), with_totals, with_blanks=True)
        if "prediction" in table.names:
            raise UserError(f"{source} has a column named prediction already")
        write_rows(output, itertools.chain([[*table.names, "prediction"]], self._predicted_rows(table)))

    def _predicted_rows(self, table: Table) -> Iterator[Any]:
        for chunk in table.chunks():
            inputs = Arrays(**encoding.encode_inputs(chunk, self.assets))
            for what, rows in encoding.unlike_training(chunk, inputs.arrays, self.assets).items():
                remark(f"{chunk.where(rows)}: from here on, {rows.sum():,} of {len(rows):,} rows {what}")
            batches = [inputs[rows] for rows in torch.arange(len(inputs)).split(self.config.train.batch_size)]
            predictions = [value for batch in batches for value in self._predictions(batch)]
            for cells, prediction in zip(chunk.for_output(table.names, not self.classes), predictions, strict=True):
                yield [*cells, prediction]

    def _predictions(self, batch: dict[str, torch.Tensor]) -> list[Any]:
        output = self._outputs({name: tensor.to(self.device) for name, tensor in batch.items()}).cpu()
        if self.classes:
            return [self.classes[index] for index in output.argmax(1).tolist()]
        return (output.squeeze(1).double() * self.assets["target"]["scale"] + self.assets["target"]["mean"]).tolist()


def _describe(table: Table, fitted: dict[str, Any]) -> None:
    target = fitted["target"]
    kind = f"classification into {len(target['classes']):,} classes" if "classes" in target else "regression"
    rows = {"table": f"{table.path}: {table.length:,} rows", "target": f"{target['name']}, as {kind}"}
    for name in ("numeric", "categorical"):
        if columns := [column["name"] for column in fitted[name]]:
            rows[name] = ", ".join(columns[:8]) + f" and {len(columns) - 8:,} more" * (len(columns) > 8)
    say_table(rows)
    for note in fitted.pop("notes"):
        remark(note)
