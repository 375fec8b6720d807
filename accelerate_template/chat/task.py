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
from ..console import progress_bar, warn
from ..data.parts import split_source
from ..data.seeds import derive_seed
from ..distributed.devices import attention_for_sampling
from ..distributed.fsdp import is_fsdp
from ..files import write_rows
from ..model.exports import check_weights, convert_weights, save_whole_model, write_checked
from ..model.large_models import weights_can_wait
from ..readers.formats import reading
from ..readers.lines import read_lines
from ..readers.records import Record, Source
from ..task import Task
from . import export, losses, models
from .examples import Encoder, account_for_cuts
from .legacy import LegacyEncoder
from .rows import RowReader, holds_chats
from .sampling import pad_left
from .turns import ChatFormat

DEFAULT_LIMIT = 8192  # tokens, for a model that states none


class ChatTask(Task):
    """A subclass writes `dataset`, `collate` and `forward`. Dropout is off, so any processes train the same."""

    class Config(Section):
        messages: str = Field("messages", description="The column with the chats, if the data has it.")
        prompt: str = Field("prompt", description="The column with the prompts.")
        chat_template: str | None = Field(None, description="A .jinja file to use instead of the model's template.")
        max_length: int | None = Field(None, ge=2, description="Tokens of an example. Unset: the model's own limit.")
        answer_length: int = Field(512, ge=1, description="The most tokens of an answer of predict.py.")
        lora_rank: int | None = Field(None, ge=1, description="Train only LoRA adapters of this rank.")
        lora_alpha: float | None = Field(None, gt=0, description="Adapters count alpha / rank. Unset: twice the rank.")
        lora_targets: list[str] | str | None = Field(
            None, description="[q_proj,v_proj]. Unset: the blocks' linear layers."
        )
        lora_merge: bool | None = Field(
            None, description="Export the model with the adapters merged into it. Unset: if only then it would stop."
        )

    has_private_text = True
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
        has_chats = holds_chats(split_source(self.config, "train"), self.settings, self.config.data.streaming)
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
            self.tokenizer: Any = transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
            if models.GENERATION in self.assets["tokenizer"]:
                inner.generation_config = transformers.GenerationConfig.from_pretrained(folder)
        self.chat = ChatFormat(self.tokenizer, datetime.fromisoformat(self.assets.get("date", "2000-01-01")))
        positions = getattr(model.config.get_text_config(), "max_position_embeddings", None) or 0
        limits = [settings.max_length, positions if positions > 1 else None]
        limit, is_legacy = min(filter(None, limits), default=DEFAULT_LIMIT), self.config.hold_out.is_legacy
        rows, learns_chats = RowReader(settings, is_legacy), self.assets.get("chats", False)
        self.encoder = (LegacyEncoder if is_legacy else Encoder)(self.chat, rows, limit, learns_chats)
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
        """Returns an answer's text, with any special tokens but its end mark."""
        return self.tokenizer.decode(tokens[:-1] if tokens[-1] in self.end_tokens else tokens)

    def generate(self, prompts: Sequence[Sequence[int]], max_new_tokens: int) -> list[list[int]]:
        """Returns greedy answers, with their end marks, from one batch. Under FSDP it is collective, and sharded."""
        ends, (tokens, mask) = self.end_tokens, pad_left(prompts, self.device)
        options: dict[str, Any] = {"do_sample": False, "num_beams": 1, "repetition_penalty": 1.0, "use_cache": True}
        options |= {"max_length": None, "max_new_tokens": max_new_tokens, "eos_token_id": ends, "pad_token_id": ends[0]}
        with self.run_link.autocast(), attention_for_sampling():
            output = self.model.generate(input_ids=tokens, attention_mask=mask, synced_gpus=is_fsdp(self), **options)
        answers = output[:, tokens.shape[1] :].tolist()
        lengths = [next((at + 1 for at, token in enumerate(answer) if token in ends), None) for answer in answers]
        return [answer[:length] for answer, length in zip(answers, lengths, strict=True)]

    def answer(self, record: Record) -> str:
        """The prompt is cut only if the answer needs the room, and to no less than half of the limit."""
        encoder, most, lost = self.encoder, self.settings.answer_length, self.encoder.lost.copy()
        for least in (1, encoder.limit // 8, encoder.limit - encoder.limit // 2):
            encoder.lost = lost.copy()  # only the last try counts
            prompt = encoder.prompt(record, encoder.limit - max(1, min(least, most)))
            (tokens,) = self.generate([prompt], min(most, encoder.limit - len(prompt)))
            if tokens[-1] in self.end_tokens or len(tokens) >= min(most, encoder.limit - encoder.limit // 2):
                break
        return self.text_of(tokens)

    def predict(self, source: str, output: Path) -> None:
        records = list(Source(source, self.encoder.columns, with_blanks=True, with_totals=True))
        for record in records:  # so that a bad row shows before the work
            self.encoder.rows.read(record, [])
        names = list(dict.fromkeys(name for record in records for name in record.cells))
        answers = map(self.answer, progress_bar(records, "answering"))
        rows = [[*(_as_text(record.cells.get(name)) for name in names), next(answers)] for record in records]
        write_rows(output, [[*names, "prediction"], *rows])
        account_for_cuts(source, self.encoder)

    def export(self, folder: Path) -> None:
        write_checked(folder / "pretrained", self._write_export, self._check_export)

    def _write_export(self, folder: Path) -> None:
        model, name = self.model, self.config.model["name"]
        if not self.settings.lora_rank:
            save_whole_model(model, folder)
        elif self._merges:
            convert_weights(whole := models.merged(model, self._base()), model.get_input_embeddings().weight.dtype)
            save_whole_model(whole, folder)
        else:
            adapter = model.peft_config["default"]
            adapter.base_model_name_or_path = str(Path(name).resolve()) if Path(name).is_dir() else name
            adapter.revision = None if Path(name).is_dir() else self.assets["revision"]
            model.save_pretrained(folder, save_embedding_layers=False)
        self.tokenizer.save_pretrained(folder)
        export.save_generation_config(folder, self.assets["tokenizer"].get(models.GENERATION), self._learnt_ends)

    def _check_export(self, folder: Path) -> None:
        export.check_tokens(folder, self.tokenizer, self._learnt_ends)
        if not self._is_large:
            export.check_logits(folder, self.model, self.tokenizer, self._learnt_ends)
        elif self._merges:  # which has needed the whole model anyway
            export.check_logits(
                folder, models.with_adapters(self.model, self._base()), self.tokenizer, self._learnt_ends
            )
        else:
            check_weights(folder, self.model)

    @property
    def _merges(self) -> bool:
        """peft takes its stop tokens from the base model, so an adapter alone would not stop at a new end mark."""
        is_asked = self._has_a_new_end if self.settings.lora_merge is None else self.settings.lora_merge
        return bool(self.settings.lora_rank and is_asked)

    @property
    def _has_a_new_end(self) -> bool:
        return bool({*self._learnt_ends} - {*self._own_ends})

    @property
    def _learnt_ends(self) -> list[int]:
        of_chats = self.chat.ends() if self.assets.get("chats") else []
        return of_chats or export.token_list(self.tokenizer.eos_token_id)

    def _warn_if_it_will_not_stop(self) -> None:
        if self.assets["chats"] and self.tokenizer.chat_template and not self.chat.ends():
            warn("the chat template ends a turn with no special token, so the tuned model's answers will not stop")
        elif self.settings.lora_rank and self._has_a_new_end and not self._merges:
            warn("with task.lora_merge=false, give `generate` the exported generation config, or it will not stop")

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
