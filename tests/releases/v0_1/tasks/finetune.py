"""Fine-tunes a pretrained causal language model on pairs of a prompt and a response."""

import tempfile
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
import transformers
from pydantic import Field
from torch.nn.utils.rnn import pad_sequence

from ..config import Section
from ..data.sources import load_rows, load_split, reading, require_columns, split_source
from ..data.spreadsheets import write_rows
from ..data.stream import Stream
from ..task import Mean, Task
from ..utils import UserError

MASKED = -100
transformers.logging.disable_progress_bar()


def pretrained(name: str, saved_config: Any = None) -> torch.nn.Module:
    """With a saved config nothing is downloaded, as the run has the weights."""
    models = transformers.AutoModelForCausalLM
    if saved_config:
        return models.from_config(transformers.AutoConfig.for_model(**saved_config), dtype=torch.float32)
    with reading(f"the model {name}"):
        return models.from_pretrained(name, dtype=torch.float32, use_safetensors=True)


class FinetuneTask(Task):
    class Config(Section):
        prompt: str = Field("prompt", description="The column with the prompts.")
        response: str = Field("response", description="The column with the responses.")
        max_length: int = Field(512, ge=2, description="Tokens of a pair. A long prompt loses its start.")

    prepared_from = ("model.name",)

    def prepare(self) -> dict[str, Any]:
        name = self.config.model["name"]
        with reading(f"the model {name}"), tempfile.TemporaryDirectory() as folder:
            config = transformers.AutoConfig.from_pretrained(name).to_diff_dict()
            transformers.AutoTokenizer.from_pretrained(name).save_pretrained(folder)
            files = {file.name: file.read_text("utf-8") for file in Path(folder).glob("*.j*")}  # .json and .jinja
        return {"config": config, "tokenizer": files}

    def build_model(self, **arguments: Any) -> Any:
        with tempfile.TemporaryDirectory() as folder:
            for name, content in self.assets["tokenizer"].items():
                Path(folder, Path(name).name).write_text(content, "utf-8")
            self.tokenizer: Any = transformers.AutoTokenizer.from_pretrained(folder)
        model = super().build_model(saved_config=self.assets["config"] if self.is_restored else None)
        return model.eval()  # no dropout, so that the layout is free

    def dataset(self, split: str) -> Any:
        if self.config.data.streaming:
            stream = Stream(self.config)
            require_columns(self.config.data.path, stream.head[0], self.settings.prompt, self.settings.response)
            return stream if split == "train" else stream.validation_rows()
        rows, path = load_split(self.config, split), split_source(self.config, split)
        for name in (self.settings.prompt, self.settings.response):
            require_columns(path, rows.column_names, name)
            if (column := rows.data[name]).null_count:
                raise UserError(f"{path}, row {column.is_null().index(True).as_py() + 1}: {name} is missing")
        return rows

    def collate(self, examples: list[Any]) -> Any:
        tokens, labels = [], []
        for example in examples:
            response = self.tokenizer.encode(str(example[self.settings.response]), add_special_tokens=False)
            response = [*response, self.tokenizer.eos_token_id][: self.settings.max_length - 1]
            prompt = self._prompt(example, room=self.settings.max_length - len(response))
            tokens.append(torch.tensor(prompt + response))
            labels.append(torch.tensor([MASKED] * len(prompt) + response))
        # No token attends to the padding after it, so there is no need for an attention mask.
        return pad_sequence(tokens, batch_first=True), pad_sequence(labels, batch_first=True, padding_value=MASKED)

    def _prompt(self, example: dict[str, Any], room: int) -> list[int]:
        tokens = self.tokenizer.encode(str(example[self.settings.prompt]), verbose=False)
        return tokens[-room:] or [self.tokenizer.eos_token_id]

    def forward(self, batch: list[torch.Tensor]) -> dict[str, Mean]:
        tokens, labels = batch[0][:, :-1], batch[1][:, 1:]
        logits = self.model(tokens, attention_mask=torch.ones_like(tokens), use_cache=False).logits
        loss = F.cross_entropy(logits.flatten(0, 1).float(), labels.flatten(), reduction="sum")
        return {"loss": Mean(loss, (labels != MASKED).sum())}

    def predict(self, source: str, output: Path) -> None:
        rows = load_rows(source)
        require_columns(source, rows.column_names, self.settings.prompt)
        write_rows(output, [[*rows.column_names, "prediction"], *([*row.values(), self._answer(row)] for row in rows)])

    def _answer(self, row: dict[str, Any]) -> str:
        half, end = self.settings.max_length // 2, self.tokenizer.eos_token_id
        prompt = torch.tensor([self._prompt(row, room=half)], device=self.device)
        options = {"max_new_tokens": half, "do_sample": False, "pad_token_id": end, "eos_token_id": end}
        tokens = self.model.generate(prompt, attention_mask=torch.ones_like(prompt), **options)
        return self.tokenizer.decode(tokens[0, prompt.shape[1] :], skip_special_tokens=True)

    def export(self, folder: Path) -> None:
        self.model.save_pretrained(folder / "pretrained")
        self.tokenizer.save_pretrained(folder / "pretrained")
