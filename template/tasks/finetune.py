"""Fine-tunes a pretrained causal language model on chats, on prompts and responses, or on plain text."""

import json
from datetime import datetime
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from pydantic import Field

from accelerate_template import (
    Mean,
    Section,
    Task,
    UserError,
    derive_seed,
    say,
    say_table,
    split_mask,
    split_source,
    write_rows,
)
from accelerate_template.chat import losses, models
from accelerate_template.chat.examples import Encoded, Encoder, Example, Examples, holds_chats, marked
from accelerate_template.chat.models import pretrained  # noqa: F401 (configs name it here)
from accelerate_template.chat.turns import ChatFormat
from accelerate_template.distributed.fsdp import is_fsdp
from accelerate_template.log.console import progress_bar
from accelerate_template.readers.formats import reading
from accelerate_template.readers.lines import read_lines
from accelerate_template.readers.records import Source
from accelerate_template.readers.stream import Stream


class FinetuneTask(Task):
    class Config(Section):
        messages: str = Field("messages", description="The column with the chats, if the data has it.")
        prompt: str = Field("prompt", description="The column with the prompts.")
        response: str = Field("response", description="The column with the responses.")
        text: str = Field("text", description="The column with plain text, for data without those.")
        chat_template: str | None = Field(None, description="A .jinja file to use instead of the model's template.")
        max_length: int = Field(512, ge=2, description="Tokens of an example. A long prompt loses its start.")
        lora_rank: int | None = Field(None, ge=1, description="Train only LoRA adapters of this rank.")
        lora_alpha: float | None = Field(None, gt=0, description="Adapters count alpha / rank. Unset: twice the rank.")
        lora_targets: list[str] | str | None = Field(
            None, description="[q_proj,v_proj]. Unset: the blocks' linear layers."
        )
        lora_merge: bool = Field(False, description="Export the whole model with the adapters merged into it.")
        samples: int = Field(3, ge=0, description="Held-out prompts to answer at each evaluation.")
        sample_length: int = Field(48, ge=1, description="The most tokens of those answers.")

    abilities: losses.Abilities | None = None
    shown: list[Example] | None = None  # the examples whose prompts are answered

    @property
    def prepared_from(self) -> tuple[str, ...]:  # type: ignore[override]
        """A frozen base may move, as its checksum guards it."""
        lora = ("task.lora_rank", "task.lora_alpha", "task.chat_template", "model.revision")
        return lora if self.settings.lora_rank else ("model.name", *lora)

    def prepare(self) -> dict[str, Any]:
        file, model = self.settings.chat_template, self.config.model
        with reading(f"task.chat_template {file}"):
            template = "".join(read_lines(Path(file).expanduser())) if file else None
        assets = models.describe(model["name"], model.get("revision"), template)
        has_chats = holds_chats(self.config.data.path, self.settings, self.config.data.streaming)
        return assets | {"date": str(datetime.now().date()), "chats": has_chats}

    def build_model(self, **arguments: Any) -> Any:
        settings = self.settings
        if settings.lora_rank:
            seed = derive_seed(self.config.seed, "lora")
            model = models.with_lora(self._base(), settings.lora_rank, settings.lora_alpha, settings.lora_targets, seed)
        else:
            model = super().build_model(saved_config=self.assets["config"]) if self.is_restored else self._base()
        with models.as_folder(self.assets["tokenizer"]) as folder:
            self.tokenizer: Any = transformers.AutoTokenizer.from_pretrained(folder)
            if models.GENERATION in self.assets["tokenizer"]:
                inner = model.get_base_model() if settings.lora_rank else model
                inner.generation_config = transformers.GenerationConfig.from_pretrained(folder)
        self.chat = ChatFormat(self.tokenizer, datetime.fromisoformat(self.assets.get("date", "2000-01-01")))
        positions = getattr(model.config.get_text_config(), "max_position_embeddings", 0)
        limit = min(settings.max_length, positions if positions > 1 else 1 << 30)
        self.encoder = Encoder(self.chat, settings, limit, self.assets.get("chats", False))
        return model.eval()  # no dropout, so that the layout is free

    def _base(self) -> Any:
        """At the commit that the run began with."""
        commit = self.assets.get("revision") if self.assets.get("name") == self.config.model["name"] else None
        is_ours = self.config.model["_target_"] == f"{__name__}.pretrained"
        return super().build_model(saved_config=None, **({"revision": commit} if commit and is_ours else {}))

    def dataset(self, split: str) -> Any:
        if self.config.data.streaming and split in ("train", "val"):
            stream = Stream(self.config, lambda records: Encoded(records, self.encoder), self.encoder.columns)
            if split == "train":
                self._show_example(Encoded(stream.head, self.encoder))
                return stream
            examples: Any = Encoded(stream.validation_rows(), self.encoder)
        else:
            source = Source(split_source(self.config, split), self.encoder.columns, with_totals=True)
            uses_date = "strftime_now" in str(self.tokenizer.chat_template)
            examples = Examples(source, self.encoder, [self.assets["tokenizer"], uses_date and self.chat.today])
            examples.rows = rows = np.flatnonzero(split_mask(self.config, split, len(examples)))
            cut, empty = examples.was_cut[rows].sum(), (examples.trained[rows] == 0).sum()
            about = f"{examples.trained[rows].sum():,} of {examples.lengths[rows].sum():,} tokens have a loss"
            if unanswered := (examples.trained[rows] == 1).sum():  # only the end mark
                about += f"; {unanswered:,} have an empty answer"
            say_table({split: f"{about}; {cut:,} examples were cut, and {empty:,} have nothing to learn from"})
            if empty == len(rows):
                raise UserError(f"{source.path}: no {split} example has anything to learn from, such as an answer")
        if split == "train":
            self._show_example(examples)
        elif self.shown is None:
            some = (examples[index] for index in range(min(len(examples), 10 * self.settings.samples)))
            self.shown = [each for each in some if each.trained.any()][: self.settings.samples]
        return examples

    def _show_example(self, examples: Any) -> None:
        example = next((each for each in examples if each.trained.any()), examples[0])
        say(f"an example, with the trained part in [[ ]]:\n{''.join(marked(example, self.tokenizer))}\n")

    def collate(self, examples: list[Any]) -> Any:
        return losses.collate(examples)

    def forward(self, batch: dict[str, Any]) -> dict[str, Mean]:
        self.abilities = self.abilities or losses.find_abilities(self.model, batch["tokens"])
        return {"loss": Mean(losses.summed_loss(self.model, batch, self.abilities), batch["count"])}

    def evaluate(self) -> dict[str, Any]:
        texts = []
        for example in self.shown or []:
            first = int(example.trained.argmax())
            prompt = example.tokens[: first if first > 1 else (len(example.tokens) + 1) // 2].tolist()
            answer, _ = self._generate(prompt, min(self.settings.sample_length, self.encoder.limit - len(prompt)))
            texts.append(f"{self.tokenizer.decode(prompt[-100:])}[[{answer}]]")
        return {"samples": "\n\n".join(texts)} if texts else {}

    def answer(self, prompt: list[int]) -> str:
        """Within training's limits: a prompt is cut only if the answer needs the room, and to no less than half."""
        limit = self.encoder.limit
        for room in sorted({max(limit - len(prompt), least, 1) for least in (0, limit // 8, limit - limit // 2)}):
            text, has_ended = self._generate(self.encoder.end_of(prompt, limit - room), room)
            if has_ended:
                break
        return text

    def _generate(self, prompt: list[int], room: int) -> tuple[str, bool]:
        """Greedily. Also tells whether the answer ended by itself."""
        own = np.ravel(self.model.generation_config.eos_token_id or []).tolist()
        ends = [each for each in [self.tokenizer.eos_token_id, *self.chat.ends(), *own] if each is not None]
        options: dict[str, Any] = {"do_sample": False, "num_beams": 1, "repetition_penalty": 1.0}
        options |= {"max_length": None, "use_cache": True}
        options |= {"max_new_tokens": room, "eos_token_id": ends, "pad_token_id": ends[0], "synced_gpus": is_fsdp(self)}
        tokens = torch.tensor([prompt], device=self.device)
        answer = self.model.generate(input_ids=tokens, attention_mask=torch.ones_like(tokens), **options)
        *rest, last = answer[0, len(prompt) :].tolist()
        return self.tokenizer.decode(rest if last in ends else [*rest, last], skip_special_tokens=True), last in ends

    def predict(self, source: str, output: Path) -> None:
        records = list(Source(source, self.encoder.columns, with_blanks=True, with_totals=True))
        prompts = [self.encoder.prompt(record) for record in records]
        names = list(dict.fromkeys(name for record in records for name in record.cells))
        cells = ([_as_text(record.cells.get(name)) for name in names] for record in records)
        answers = map(self.answer, progress_bar(prompts, "answering"))
        write_rows(output, [[*names, "prediction"], *([*row, each] for row, each in zip(cells, answers, strict=True))])

    def export(self, folder: Path) -> None:
        model, folder, name = self.model, folder / "pretrained", self.config.model["name"]
        if self.settings.lora_rank and not self.settings.lora_merge:
            adapter = model.peft_config["default"]
            adapter.base_model_name_or_path = str(Path(name).resolve()) if Path(name).is_dir() else name
            adapter.revision = None if Path(name).is_dir() else self.assets["revision"]
            model.save_pretrained(folder, save_embedding_layers=False)
        else:
            if self.settings.lora_rank:
                model = models.merged(model, self._base()).to(model.get_input_embeddings().weight.dtype)
            # transformers refuses to save some generation configs that it loads, so the file is copied instead.
            kept, model.generation_config = (
                model.generation_config,
                transformers.GenerationConfig.from_model_config(model.config),
            )
            model.save_pretrained(folder)
            model.generation_config = kept
        self.tokenizer.save_pretrained(folder)
        if text := self.assets["tokenizer"].get(models.GENERATION):
            (folder / models.GENERATION).write_text(text, "utf-8")


def _as_text(cell: Any) -> str:
    return "" if cell is None else json.dumps(cell, ensure_ascii=False) if isinstance(cell, list | dict) else str(cell)
