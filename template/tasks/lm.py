"""A language model on any text."""

from functools import cached_property
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from pydantic import Field
from torch.utils.checkpoint import checkpoint

from ..muon import Muon
from ..utils import LerpFloat
from accelerate_template import (
    Mean,
    Section,
    Task,
    attention_for_sampling,
    blocks,
    build_optimizer,
    split_source,
    write_rows,
)
from accelerate_template.data.hold_out import start_of_hold_out
from accelerate_template.data.parts import own_source
from accelerate_template.readers import text
from accelerate_template.readers.cache import cached, remark
from accelerate_template.readers.records import Source
from accelerate_template.readers.stream import Rows, Stream

MOST_HELD_OUT = 250_000  # tokens; evaluating a share of a large text would take longer than training
LOGITS_AT_ONCE = 1 << 26


def summed_cross_entropy(logits: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
    """Works in fp32, but holds only a chunk of large logits in it. The compiler does as much by itself."""

    def of_chunk(rows: torch.Tensor, own_targets: torch.Tensor) -> torch.Tensor:
        return F.cross_entropy(rows.float(), own_targets, reduction="sum")

    if torch.compiler.is_compiling() or logits.numel() <= LOGITS_AT_ONCE:
        return of_chunk(logits, targets)
    size = LOGITS_AT_ONCE // logits.shape[1]
    chunks = zip(logits.split(size), targets.split(size), strict=True)
    return torch.stack([checkpoint(of_chunk, *chunk, use_reentrant=False) for chunk in chunks]).sum()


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
    has_private_text = True  # a sample may repeat what it has read

    @cached_property
    def path(self) -> str:
        return split_source(self.config, "train") or text.python_manual()

    def prepare(self) -> dict[str, Any]:
        return self._vocabulary() | {"most_held_out": MOST_HELD_OUT}

    def _vocabulary(self) -> dict[str, Any]:
        if self.settings.tokenizer:
            return text.hub_tokenizer(self.settings.tokenizer)
        if self.config.data.streaming:
            return text.characters_in([self._join(self.stream.head)])
        column = self.settings.column
        key = Source(self.path, [column]).key
        return cached(key, lambda _: text.characters_in(text.pieces(self.path, column)))[1]

    def build_model(self, **arguments: Any) -> Any:
        self.tokenizer, self.length = text.Tokenizer(self.assets), self.settings.context
        self.ramp = LerpFloat(self.settings.first_context or self.length, self.length, 1)
        return super().build_model(vocabulary=self.tokenizer.size)

    @cached_property
    def stream(self) -> Stream:
        data = self.config.data.model_copy(update={"path": self.config.data.path or self.path})
        config = self.config.model_copy(update={"data": data})
        return Stream(
            config, lambda rows: self._windows(self.tokenizer.encode(self._join(rows)), "train"), [self.settings.column]
        )

    def dataset(self, split: str) -> Any:
        """Without validation data, the end of the text is held out; of a stream, a part of its first block."""
        data, has_val = self.config.data, bool(own_source(self.config, "val"))
        if split != "train" and (split != "val" or has_val):
            path = str(split_source(self.config, split))
            return self._windows(text.load_tokens(path, self.settings.column, self.tokenizer), split)
        if data.streaming and split == "train":
            return self.stream
        if data.streaming:
            return self._windows(self.tokenizer.encode(self._join(self.stream.validation_rows())), split)
        tokens = text.load_tokens(self.path, self.settings.column, self.tokenizer)
        cut = len(tokens) if has_val else start_of_hold_out(self.config, len(tokens))
        if len(tokens) - cut > (most := self.assets.get("most_held_out", len(tokens))):
            remark(f"only the last {most:,} tokens are held out. To evaluate on more, use data.val_path")
            cut = len(tokens) - most
        return self._windows(tokens[:cut] if split == "train" else tokens[cut:], split)

    def _join(self, records: Rows) -> str:
        return text.join((record.text(self.settings.column) for record in records), self.stream.source.kind == "text")

    def _windows(self, tokens: Any, split: str) -> text.Windows:
        stride = self.settings.stride if split == "train" else None
        return text.Windows(tokens, self.settings.context, stride or self.settings.context)

    def optimizers(self) -> list[torch.optim.Optimizer]:
        matrices = [weight for block in blocks(self) for weight in block.parameters() if weight.ndim == 2]
        if not (self.settings.muon_lr and matrices):
            return super().optimizers()
        others = [weight for weight in self.parameters() if all(weight is not matrix for matrix in matrices)]
        muon = Muon(matrices, self.settings.muon_lr, weight_decay=self.settings.muon_weight_decay)
        return [build_optimizer(self.config.optim, others, self.config.train.decay_all), muon]

    def before_step(self, done: float) -> None:
        self.length = self.ramp(2 * done)

    def forward(self, batch: list[torch.Tensor]) -> dict[str, Mean]:
        inputs, targets = self._shortened(batch) if self.training and self.settings.first_context else batch
        loss = summed_cross_entropy(self.model(inputs).flatten(0, 1), targets.flatten())
        return {"loss": Mean(loss, (targets != text.PADDING).sum())}

    @torch.compiler.disable  # which would compile anew for each value of `self.length`
    def _shortened(self, batch: list[torch.Tensor]) -> list[torch.Tensor]:
        return [windows[:, : self.length].contiguous() for windows in batch]

    def evaluate(self) -> dict[str, float | str]:
        return {"sample": self.sample(self.settings.prompt)} if self.settings.sample_length else {}

    @torch.no_grad()
    @attention_for_sampling()
    def sample(self, prompt: str) -> str:
        tokens = self.tokenizer.encode(prompt or "\n").tolist()
        start = len(tokens)
        for _ in range(self.settings.sample_length):
            logits = self.model(torch.tensor([tokens[-self.settings.context :]], device=self.device))[0, -1]
            tokens.append(int((logits.float() - torch.empty_like(logits).exponential_().log()).argmax()))
        return self.tokenizer.decode(tokens[start:])

    def predict(self, source: str, output: Path) -> None:
        """Continues each line."""
        prompts = [record.text(self.settings.column).rstrip("\n") for record in Source(source, [self.settings.column])]
        write_rows(output, [("prompt", "prediction"), *((prompt, self.sample(prompt)) for prompt in prompts)])
