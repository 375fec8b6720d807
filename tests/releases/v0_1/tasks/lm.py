"""A language model on any text."""

from functools import cached_property
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from pydantic import Field

from ..config import Section
from ..data import text
from ..data.cache import cached
from ..data.sources import find_data, fingerprint, load_rows, require_columns
from ..data.spreadsheets import write_rows
from ..data.stream import Rows, Stream
from ..task import Mean, Task
from ..training.hardware import blocks
from ..training.muon import Muon
from ..training.optimizers import build_optimizer
from ..utils import LerpFloat


class LanguageModelTask(Task):
    class Config(Section):
        column: str = Field("text", description="The column with the text, for data that has columns.")
        tokenizer: str | None = Field(None, description="A Hub name or a folder. Unset: characters.")
        context: int = Field(64, ge=1, description="Tokens in a window.")
        stride: int | None = Field(None, ge=1, description="Tokens between training windows. Unset: the context.")
        first_context: int | None = Field(None, ge=1, description="Windows start this short, and grow until half-way.")
        muon_lr: float | None = Field(0.02, gt=0, description="Muon's rate for the blocks' matrices; null uses optim.")
        muon_weight_decay: float = Field(0.0, ge=0, description="For those matrices.")
        prompt: str = Field("\n", min_length=1, description="What the samples continue.")
        sample_length: int = Field(200, ge=0, description="Tokens to sample at each evaluation.")

    prepared_from = ("task.tokenizer",)

    @cached_property
    def path(self) -> str:
        return self.config.data.path or text.python_manual()

    def prepare(self) -> dict[str, Any]:
        if self.settings.tokenizer:
            return text.hub_tokenizer(self.settings.tokenizer)
        if self.config.data.streaming:
            return text.characters_in([self._join(self.stream.head)])
        column = self.settings.column
        return cached([fingerprint(self.path), column], lambda _: text.characters_in(text.pieces(self.path, column)))[1]

    def build_model(self, **arguments: Any) -> Any:
        self.tokenizer, self.length = text.Tokenizer(self.assets), self.settings.context
        self.ramp = LerpFloat(self.settings.first_context or self.length, self.length, 1)
        return super().build_model(vocabulary=self.tokenizer.size)

    @cached_property
    def stream(self) -> Stream:
        config = self.config.model_copy(update={"data": self.config.data.model_copy(update={"path": self.path})})
        return Stream(config, lambda rows: self._windows(self.tokenizer.encode(self._join(rows)), "train"))

    def dataset(self, split: str) -> Any:
        """Without data.val_path, the end of the text is held out; of a stream, its start."""
        data = self.config.data
        if split == "val" and data.val_path:
            return self._windows(text.load_tokens(data.val_path, self.settings.column, self.tokenizer), split)
        if data.streaming and split == "train":
            return self.stream
        if data.streaming:
            return self._windows(self.tokenizer.encode(self._join(self.stream.validation_rows())), split)
        tokens = text.load_tokens(self.path, self.settings.column, self.tokenizer)
        cut = len(tokens) if data.val_path else int(len(tokens) * (1 - data.val_fraction))
        return self._windows(tokens[:cut] if split == "train" else tokens[cut:], split)

    @cached_property
    def _rows_are_lines(self) -> bool:
        return find_data(self.path)[0] == "text"

    def _join(self, rows: Rows) -> str:
        for row in rows[:1]:
            require_columns(self.path, row, self.settings.column)
        return text.join((row[self.settings.column] for row in rows), self._rows_are_lines)

    def _windows(self, tokens: Any, split: str) -> text.Windows:
        stride = self.settings.stride if split == "train" else None
        return text.Windows(tokens, self.settings.context, stride or self.settings.context)

    def optimizers(self) -> list[torch.optim.Optimizer]:
        matrices = [each for block in blocks(self) for each in block.parameters() if each.ndim == 2]
        if not (self.settings.muon_lr and matrices):
            return super().optimizers()
        others = [each for each in self.parameters() if all(each is not matrix for matrix in matrices)]
        muon = Muon(matrices, self.settings.muon_lr, weight_decay=self.settings.muon_weight_decay)
        return [build_optimizer(self.config.optim, others), muon]

    def before_step(self, done: float) -> None:
        self.length = self.ramp(2 * done)

    def forward(self, batch: list[torch.Tensor]) -> dict[str, Mean]:
        inputs, targets = (each[:, : self.length] if self.training else each for each in batch)
        loss = F.cross_entropy(self.model(inputs).flatten(0, 1).float(), targets.flatten(), reduction="sum")
        return {"loss": Mean(loss, (targets != text.PADDING).sum())}

    def evaluate(self) -> dict[str, float | str]:
        return {"sample": self.sample(self.settings.prompt)} if self.settings.sample_length else {}

    @torch.no_grad()
    def sample(self, prompt: str) -> str:
        tokens = self.tokenizer.encode(prompt or "\n").tolist()
        start = len(tokens)
        for _ in range(self.settings.sample_length):
            logits = self.model(torch.tensor([tokens[-self.settings.context :]], device=self.device))[0, -1]
            tokens.append(int((logits.float() - torch.empty_like(logits).exponential_().log()).argmax()))
        return self.tokenizer.decode(tokens[start:])

    def predict(self, source: str, output: Path) -> None:
        """Continues each line."""
        rows = load_rows(source)
        require_columns(source, rows.column_names, self.settings.column)
        prompts = [str(prompt).rstrip("\n") for prompt in rows[self.settings.column]]
        write_rows(output, [("prompt", "prediction"), *((prompt, self.sample(prompt)) for prompt in prompts)])
