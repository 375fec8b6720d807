"""What tasks on a pretrained language model share: its tokenizer and template, LoRA, answering, and the export."""

import json
from collections.abc import Sequence
from datetime import datetime
from pathlib import Path
from typing import Any

import torch
import transformers
from pydantic import Field
from torch import Tensor

from ..config.schema import Section
from ..config.targets import resolve
from ..console import note, progress_bar, warn
from ..data.seeds import derive_seed
from ..distributed.fsdp import is_fsdp
from ..files import write_rows
from ..model.large_models import weights_can_wait
from ..readers.formats import reading
from ..readers.lines import read_lines
from ..readers.records import Source
from ..task import Task
from . import export, losses, models
from .examples import Encoder, holds_chats
from .sampling import pad_left
from .turns import ChatFormat


class ChatTask(Task):
    """A subclass writes `dataset`, `collate` and `forward`. Dropout is off, so any processes train the same."""

    class Config(Section):
        messages: str = Field("messages", description="The column with the chats, if the data has it.")
        prompt: str = Field("prompt", description="The column with the prompts.")
        chat_template: str | None = Field(None, description="A .jinja file to use instead of the model's template.")
        max_length: int = Field(512, ge=2, description="Tokens of an example. A long prompt loses its start.")
        lora_rank: int | None = Field(None, ge=1, description="Train only LoRA adapters of this rank.")
        lora_alpha: float | None = Field(None, gt=0, description="Adapters count alpha / rank. Unset: twice the rank.")
        lora_targets: list[str] | str | None = Field(
            None, description="[q_proj,v_proj]. Unset: the blocks' linear layers."
        )
        lora_merge: bool = Field(False, description="Export the whole model with the adapters merged into it.")

    abilities: losses.Abilities | None = None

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
        settings, self._is_large = self.settings, weights_can_wait()
        if settings.lora_rank:
            seed = derive_seed(self.config.seed, "lora")
            model = models.with_lora(self._base(), settings.lora_rank, settings.lora_alpha, settings.lora_targets, seed)
        else:
            model = super().build_model(saved_config=self.assets["config"]) if self.is_restored else self._base()
        inner = model.get_base_model() if settings.lora_rank else model
        with models.as_folder(self.assets["tokenizer"]) as folder:
            self.tokenizer: Any = transformers.AutoTokenizer.from_pretrained(folder)
            if models.GENERATION in self.assets["tokenizer"]:
                inner.generation_config = transformers.GenerationConfig.from_pretrained(folder)
        self.chat = ChatFormat(self.tokenizer, datetime.fromisoformat(self.assets.get("date", "2000-01-01")))
        positions = getattr(model.config.get_text_config(), "max_position_embeddings", 0)
        limit = min(settings.max_length, positions if positions > 1 else 1 << 30)
        self.encoder = Encoder(self.chat, settings, limit, self.assets.get("chats", False))
        self._own_ends = export.token_list(inner.generation_config.eos_token_id)
        if not self.is_restored:
            self._warn_if_it_will_not_stop()
        return model.eval()

    def log_probs(self, batch: dict[str, Any], model: Any = None, temperature: float = 1.0) -> Tensor:
        """Takes what `losses.collate` gives. Returns the log-probability of each token that has a loss."""
        return losses.log_probs(model or self.model, batch, self._abilities(batch), temperature)

    def summed_loss(self, batch: dict[str, Any]) -> Tensor:
        """Is `-log_probs(batch).sum()`, but quicker."""
        return losses.summed_loss(self.model, batch, self._abilities(batch))

    @property
    def end_tokens(self) -> list[int]:
        """Those that end an answer: the tokenizer's, the chat template's, and the model's own."""
        ends = [*export.token_list(self.tokenizer.eos_token_id), *self.chat.ends(), *self._own_ends]
        return list(dict.fromkeys(ends))

    def text_of(self, tokens: Sequence[int]) -> str:
        """Returns an answer's text, without its end mark."""
        return self.tokenizer.decode(tokens[:-1] if tokens[-1] in self.end_tokens else tokens, skip_special_tokens=True)

    def generate(self, prompts: Sequence[Sequence[int]], max_new_tokens: int) -> list[list[int]]:
        """Returns greedy answers, with their end marks, from one batch. Under FSDP it is collective, and sharded."""
        ends, (tokens, mask) = self.end_tokens, pad_left(prompts, self.device)
        options: dict[str, Any] = {"do_sample": False, "num_beams": 1, "repetition_penalty": 1.0, "use_cache": True}
        options |= {"max_length": None, "max_new_tokens": max_new_tokens, "eos_token_id": ends, "pad_token_id": ends[0]}
        with self.run_link.autocast():
            output = self.model.generate(input_ids=tokens, attention_mask=mask, synced_gpus=is_fsdp(self), **options)
        answers = output[:, tokens.shape[1] :].tolist()
        lengths = [next((at + 1 for at, token in enumerate(answer) if token in ends), None) for answer in answers]
        return [answer[:length] for answer, length in zip(answers, lengths, strict=True)]

    def answer(self, prompt: list[int]) -> str:
        """Keeps training's limits: a prompt is cut only if the answer needs the room, and to no less than half."""
        limit = self.encoder.limit
        for room in sorted({max(limit - len(prompt), least, 1) for least in (0, limit // 8, limit - limit // 2)}):
            (tokens,) = self.generate([self.encoder.end_of(prompt, limit - room)], room)
            if tokens[-1] in self.end_tokens:
                break
        return self.text_of(tokens)

    def predict(self, source: str, output: Path) -> None:
        records = list(Source(source, self.encoder.columns, with_blanks=True, with_totals=True))
        prompts = [self.encoder.prompt(record) for record in records]
        names = list(dict.fromkeys(name for record in records for name in record.cells))
        answers = map(self.answer, progress_bar(prompts, "answering"))
        rows = [[*(_as_text(record.cells.get(name)) for name in names), next(answers)] for record in records]
        write_rows(output, [[*names, "prediction"], *rows])

    def export(self, folder: Path) -> None:
        export.write_checked(folder / "pretrained", self._write_export, self._check_export)

    def _write_export(self, folder: Path) -> None:
        model, name = self.model, self.config.model["name"]
        if not self.settings.lora_rank:
            export.save_whole_model(model, folder)
        elif self.settings.lora_merge:
            dtype = model.get_input_embeddings().weight.dtype
            export.save_whole_model(models.merged(model, self._base()).to(dtype), folder)
        else:
            adapter = model.peft_config["default"]
            adapter.base_model_name_or_path = str(Path(name).resolve()) if Path(name).is_dir() else name
            adapter.revision = None if Path(name).is_dir() else self.assets["revision"]
            model.save_pretrained(folder, save_embedding_layers=False)
        self.tokenizer.save_pretrained(folder)
        export.save_generation_config(folder, self.assets["tokenizer"].get(models.GENERATION), self._learnt_ends)

    def _check_export(self, folder: Path) -> None:
        if self._is_large:
            return note("the check of the export is skipped, as it needs the whole model in memory. export.py makes it")
        export.check_export(folder, self.model, self.tokenizer, self._learnt_ends)

    @property
    def _learnt_ends(self) -> list[int]:
        of_chats = self.chat.ends() if self.assets.get("chats") else []
        return of_chats or export.token_list(self.tokenizer.eos_token_id)

    def _warn_if_it_will_not_stop(self) -> None:
        if self.assets["chats"] and self.tokenizer.chat_template and not self.chat.ends():
            warn("the chat template ends a turn with no special token, so the tuned model's answers will not stop")
        elif self.settings.lora_rank and not self.settings.lora_merge and {*self._learnt_ends} - {*self._own_ends}:
            warn(
                f"peft loads the base model's generation config, which does not stop at "
                f"{self.tokenizer.decode(self._learnt_ends)}. Set task.lora_merge=true, or give `generate` the "
                "generation config that is exported with the adapter"
            )

    def _abilities(self, batch: dict[str, Any]) -> losses.Abilities:
        self.abilities = self.abilities or losses.find_abilities(self.model, batch["tokens"])
        return self.abilities

    def _base(self) -> torch.nn.Module:
        """Loads the pretrained model, at the commit that the run began with."""
        commit = self.assets.get("revision") if self.assets.get("name") == self.config.model["name"] else None
        is_ours = resolve("model._target_", self.config.model["_target_"]) is models.pretrained
        return super().build_model(saved_config=None, **({"revision": commit} if commit and is_ours else {}))


def _as_text(cell: object) -> str:
    return "" if cell is None else json.dumps(cell, ensure_ascii=False) if isinstance(cell, list | dict) else str(cell)
