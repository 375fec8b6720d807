"""Records as tokens with a mask of those to learn, cut to a length, and kept in the cache."""

import itertools
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ..errors import UserError
from ..log.console import progress_bar
from ..readers.cache import cached
from ..readers.records import Record, Source
from .messages import Message, read_messages, read_tools
from .turns import ChatFormat


class Example(NamedTuple):
    tokens: np.ndarray
    trained: np.ndarray  # which of them the loss covers
    was_cut: bool = False


def holds_chats(path: str | None, settings: Any, streaming: bool) -> bool:
    """By its first record."""
    columns = [settings.messages, "conversations"]
    return any(
        any(map(record.get, columns)) or isinstance(record.get(settings.prompt), list)
        for record in itertools.islice(Source(path, [*columns, settings.prompt], streaming=streaming), 1)
    )


class Encoder:
    def __init__(self, chat: ChatFormat, settings: Any, limit: int, learns_chats: bool = False) -> None:
        self.chat, self.tokenizer, self.settings, self.limit = chat, chat.tokenizer, settings, limit
        self.learns_chats = learns_chats
        self.columns = [settings.messages, "conversations", settings.prompt, settings.response, settings.text]

    def __call__(self, record: Record) -> Example:
        if messages := self._messages(record):
            tokens, trained = self._encode_chat(record, *messages)
        elif record.name_of(self.settings.prompt) or record.name_of(self.settings.response):
            prompt = self._encode_prompt(self._filled(record, self.settings.prompt))
            response = self.tokenizer.encode(
                self._filled(record, self.settings.response), add_special_tokens=False, verbose=False
            )
            tokens = [*prompt, *response, self.tokenizer.eos_token_id]
            trained = [place >= len(prompt) for place in range(len(tokens))]
        else:
            tokens = [*self._encode_prompt(text := self._plain_text(record)), self.tokenizer.eos_token_id]
            trained = [bool(text.strip())] * len(tokens)
        return self._cut(np.array(tokens, np.int32), np.array(trained, bool))

    def prompt(self, record: Record) -> list[int]:
        """What the model should answer. Of a chat that ends in an answer, what comes before that."""
        if not (found := self._messages(record, with_response=False)):
            is_pair = record.name_of(self.settings.prompt)
            text = record.text(self.settings.prompt) if is_pair else self._plain_text(record).rstrip("\n")
            if not self.learns_chats:
                return self._encode_prompt(text)
            found = [{"role": "user", "content": text}], 0
        messages = found[0][:-1] if found[0][-1]["role"] == "assistant" else found[0]
        text = _at(record, self.chat.render, messages, read_tools(record), True)
        return self.tokenizer.encode(text, add_special_tokens=False, verbose=False)

    def end_of(self, prompt: list[int], length: int) -> list[int]:
        """A prompt loses its start, but for the token that a text begins with."""
        start = prompt[:1] if length > 1 and prompt[:1] == [self.tokenizer.bos_token_id] else []
        return prompt if len(prompt) <= length else start + prompt[len(prompt) - length + len(start) :]

    def _messages(self, record: Record, with_response: bool = True) -> tuple[list[Message], int] | None:
        """A chat, and its first message that may be trained on."""
        has_pair = isinstance(record.get(self.settings.prompt), str) and record.get(self.settings.response) is not None
        for column in (self.settings.messages, "conversations"):
            if record.get(column) is not None or (record.name_of(column) and not has_pair):
                messages, system = read_messages(record, column), record.get("system")
                is_apart = isinstance(system, str) and system and messages[0]["role"] != "system"  # as in ShareGPT
                return ([{"role": "system", "content": system}] if is_apart else []) + messages, 0
        if not isinstance(record.get(self.settings.prompt), list):
            return None
        prompt = read_messages(record, self.settings.prompt)
        return prompt + (read_messages(record, self.settings.response) if with_response else []), len(prompt)

    def _encode_chat(self, record: Record, messages: list[Message], first: int) -> tuple[list[int], Any]:
        answers = [n for n, each in enumerate(messages) if each["role"] == "assistant" and each.get("weight") != 0]
        text, spans = _at(record, self.chat.spans, messages, read_tools(record), [n for n in answers if n >= first])
        found = self.tokenizer(text, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
        starts, ends = np.array(found["offset_mapping"], int).reshape(-1, 2).T
        trained = np.zeros(len(starts), bool)
        for start, end in spans:
            trained[np.searchsorted(np.maximum(ends, starts + 1), start, "right") : np.searchsorted(starts, end)] = True
        return found["input_ids"], trained

    def _encode_prompt(self, text: str) -> list[int]:
        return self.tokenizer.encode(text, verbose=False) or [self.tokenizer.eos_token_id]

    def _filled(self, record: Record, column: str) -> str:
        if record.name_of(column) and record.get(column) is None:
            raise UserError(f"{record.where}: {column} is missing")
        return record.text(column)

    def _plain_text(self, record: Record) -> str:
        if not record.name_of(self.settings.text):
            wanted = f"{self.settings.messages}; conversations; {self.settings.prompt} and {self.settings.response}"
            raise UserError(
                f"{record.where} has the columns {', '.join(record.cells)}, but needs {wanted}; or {self.settings.text}"
            )
        return record.text(self.settings.text)

    def _cut(self, tokens: np.ndarray, trained: np.ndarray) -> Example:
        """The first prompt may keep half of the length, and more if what follows it is short."""
        first = int(trained.argmax())
        if was_cut := len(tokens) > self.limit:
            prompt = self.end_of(tokens[:first].tolist(), max(self.limit - len(tokens[first:]), self.limit // 2))
            tokens = np.array([*prompt, *tokens[first : first + self.limit - len(prompt)]], np.int32)
            trained = np.append(np.zeros(len(prompt), bool), trained[first : first + self.limit - len(prompt)])
        trained[:1] = False  # nothing comes before it
        return Example(tokens, trained, was_cut)


def _at(record: Record, work: Any, *arguments: Any) -> Any:
    try:
        return work(*arguments)
    except UserError as error:
        raise UserError(f"{record.where}: {error}") from None


class Encoded:
    """Records that are tokenised when they are asked for, as a stream's are."""

    def __init__(self, records: list[Record], encoder: Encoder) -> None:
        self.records, self.encoder = records, encoder

    def __len__(self) -> int:
        return len(self.records)

    def __getitem__(self, index: int) -> Example:
        return self.encoder(self.records[index])


class Examples:
    """All of a source, tokenised once and mapped from the cache. Set `rows` to choose a split."""

    def __init__(self, source: Source, encoder: Encoder, key: Any) -> None:
        def fill(folder: Path) -> None:
            with (folder / "tokens").open("wb") as tokens, (folder / "sizes").open("wb") as sizes:
                for example in map(encoder, progress_bar(source, f"tokenising {source.path}")):
                    tokens.write(np.where(example.trained, example.tokens, ~example.tokens).tobytes())
                    sizes.write(
                        np.array([len(example.tokens), example.was_cut, example.trained.sum()], np.int64).tobytes()
                    )
                if not tokens.tell():
                    raise UserError(f"{source.path} is empty")

        code = [file.read_bytes() for file in sorted(Path(__file__).parent.glob("*.py"))]
        folder, _ = cached([source.key, encoder.columns, encoder.limit, key, code], fill)
        self.tokens = np.asarray(np.memmap(folder / "tokens", np.int32, "r"))  # one without a loss has its bits flipped
        self.lengths, self.was_cut, self.trained = np.fromfile(folder / "sizes", np.int64).reshape(-1, 3).T
        self.ends, self.rows = self.lengths.cumsum(), np.arange(len(self.lengths))

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: int) -> Example:
        row = self.rows[index]
        tokens = self.tokens[self.ends[row] - self.lengths[row] : self.ends[row]]
        return Example(np.where(tokens < 0, ~tokens, tokens), tokens >= 0, bool(self.was_cut[row]))

    def identities(self) -> Iterable[bytes]:
        return (self[index].tokens.tobytes() for index in range(len(self)))


def marked(example: Example, tokenizer: Any) -> Iterator[str]:
    """The text, with what is trained on in brackets."""
    for is_trained, run in itertools.groupby(zip(example.trained, example.tokens, strict=True), lambda pair: pair[0]):
        text = tokenizer.decode([token for _, token in run])
        text = text if len(text) < 600 else f"{text[:300]} ... {text[-200:]}"
        yield f"[[{text}]]" if is_trained else text
