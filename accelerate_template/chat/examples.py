"""A record as tokens, with a mask of those to learn, and cut to a length."""

import itertools
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np

from ..errors import UserError
from ..readers.records import Record, Source
from .messages import Message, holds_turns, read_messages, read_tools
from .turns import ChatFormat

LONGEST_TOKEN = 64  # characters; text further than so many for each token from what is kept is not tokenised


class Example(NamedTuple):
    tokens: np.ndarray
    trained: np.ndarray  # which of them the loss covers
    was_cut: bool = False


def holds_chats(path: str | None, settings: Any, streaming: bool) -> bool:
    """Goes by the first record."""
    chats, others = [settings.messages, "conversations"], [settings.prompt, getattr(settings, "chosen", "")]
    return any(
        any(map(record.get, chats)) or any(holds_turns(record.get(column)) for column in others)
        for record in itertools.islice(Source(path, [*chats, *others], streaming=streaming), 1)
    )


class Encoder:
    """It counts what it leaves out in `unused`, by column, and in `changed_turns`, by role."""

    def __init__(self, chat: ChatFormat, settings: Any, limit: int, learns_chats: bool = False) -> None:
        self.chat, self.tokenizer, self.limit, self.learns_chats = chat, chat.tokenizer, limit, learns_chats
        self.chat_columns, self.prompt_column = [settings.messages, "conversations"], settings.prompt
        self.response_column = getattr(settings, "response", "response")
        self.text_column = getattr(settings, "text", "text")
        self.columns = [*self.chat_columns, self.prompt_column, self.response_column, self.text_column]
        self.reach = LONGEST_TOKEN * max(limit, 512)
        self.used: Counter[str] = Counter()
        self.unused: Counter[str] = Counter()
        self.changed_turns: Counter[str] = Counter()

    def __call__(self, record: Record) -> Example:
        if column := self._chat_column(record):
            example = self.encode_chat(record, self._messages(record, column), 0)
            self.count_columns(record, column, "tools", *["system"] * self._has_system_apart(record, column))
        elif holds_turns(record.get(self.prompt_column)):
            prompt = read_messages(record, self.prompt_column)
            example = self.encode_chat(record, prompt + read_messages(record, self.response_column), len(prompt))
            self.count_columns(record, self.prompt_column, self.response_column, "tools")
        elif record.name_of(self.prompt_column) or record.name_of(self.response_column):
            example = self.encode_pair(filled(record, self.prompt_column), filled(record, self.response_column))
            self.count_columns(record, self.prompt_column, self.response_column)
        else:
            text = self._plain_text(record)
            tokens = [*self._encode_prompt(text[: self.reach]), self.tokenizer.eos_token_id]
            example = Example(np.array(tokens, np.int32), np.full(len(tokens), bool(text.strip())))
            self.count_columns(record, self.text_column)
        return self.cut(example)

    def prompt(self, record: Record) -> list[int]:
        """Returns what the model should answer. Of a chat that ends in an answer, that is what comes before it."""
        if column := self._chat_column(record):
            messages = self._messages(record, column)
        elif holds_turns(record.get(self.prompt_column)):
            messages = read_messages(record, self.prompt_column)
        else:
            is_pair = record.name_of(self.prompt_column)
            text = record.text(self.prompt_column) if is_pair else self._plain_text(record).rstrip("\n")
            if not self.learns_chats:
                return self._encode_prompt(text[-self.reach :])
            messages = [{"role": "user", "content": text}]
        asked, tools = messages[:-1] if messages[-1]["role"] == "assistant" else messages, read_tools(record)
        with _naming(record):
            text = self.chat.render(asked, tools, asks=True)
        return self.tokenizer.encode(self._near(text, len(text))[0], add_special_tokens=False, verbose=False)

    def end_of(self, prompt: list[int], length: int) -> list[int]:
        """Cuts a prompt. It loses its start, but for the token that a text begins with."""
        start = prompt[:1] if length > 1 and prompt[:1] == [self.tokenizer.bos_token_id] else []
        return prompt if len(prompt) <= length else start + prompt[len(prompt) - length + len(start) :]

    def encode_chat(self, record: Record, messages: list[Message], first: int) -> Example:
        """Trains on the assistant's turns from message `first` on. The example is not cut yet."""
        answers = [
            number
            for number, message in enumerate(messages)
            if number >= first and message["role"] == "assistant" and message.get("weight") != 0
        ]
        tools = read_tools(record)
        with _naming(record):
            text, spans = self.chat.spans(messages, tools, answers)
        self.changed_turns.update(_roles_of_changed_turns(messages, text))
        text, shift = self._near(text, spans[0][0] if spans else 0)
        found = self.tokenizer(text, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
        starts, ends = np.array(found["offset_mapping"], int).reshape(-1, 2).T + shift
        ends, trained = np.maximum(ends, starts + 1), np.zeros(len(starts), bool)
        for start, end in spans:
            trained[np.searchsorted(ends, start, "right") : np.searchsorted(starts, end)] = True
        return Example(np.array(found["input_ids"], np.int32), trained)

    def encode_pair(self, prompt: str, response: str) -> Example:
        """Joins the two as they are, and ends with the end token. The example is not cut yet."""
        asked = self._encode_prompt(prompt[-self.reach :])
        answer = self.tokenizer.encode(response[: self.reach], add_special_tokens=False, verbose=False)
        tokens = np.array([*asked, *answer, self.tokenizer.eos_token_id], np.int32)
        return Example(tokens, np.arange(len(tokens)) >= len(asked))

    def cut(self, example: Example, answer_length: int | None = None) -> Example:
        """The first prompt may keep half of the length, and more if the answer, or `answer_length`, is short."""
        tokens, trained, _ = example
        first = int(trained.argmax())
        answer_length = answer_length or len(tokens) - first
        if was_cut := first + answer_length > self.limit:
            prompt = self.end_of(tokens[:first].tolist(), max(self.limit - answer_length, self.limit // 2))
            answer = slice(first, first + self.limit - len(prompt))
            tokens = np.array([*prompt, *tokens[answer]], np.int32)
            trained = np.append(np.zeros(len(prompt), bool), trained[answer])
        trained[:1] = False  # nothing comes before it
        return Example(tokens, trained, was_cut)

    def count_columns(self, record: Record, *used: str) -> None:
        names = set(map(record.name_of, used))
        for name in record.cells:
            if record.get(name) not in (None, "", []):
                (self.used if name in names else self.unused)[name] += 1

    def _chat_column(self, record: Record) -> str | None:
        has_pair = isinstance(record.get(self.prompt_column), str) and record.get(self.response_column) is not None
        for column in self.chat_columns:
            if record.get(column) is not None or (record.name_of(column) and not has_pair):
                return column
        return None

    def _messages(self, record: Record, column: str) -> list[Message]:
        apart = [{"role": "system", "content": record.get("system")}] * self._has_system_apart(record, column)
        return apart + read_messages(record, column)

    def _has_system_apart(self, record: Record, column: str) -> bool:
        """ShareGPT has the system turn in a column of its own."""
        system = record.get("system")
        return isinstance(system, str) and system != "" and read_messages(record, column)[0]["role"] != "system"

    def _near(self, text: str, place: int) -> tuple[str, int]:
        """Returns the text's first token and its part near a place, and how many characters are left out before it."""
        left_out = max(0, place - self.reach - LONGEST_TOKEN)
        return text[:LONGEST_TOKEN] + text[LONGEST_TOKEN + left_out : place + self.reach], left_out

    def _encode_prompt(self, text: str) -> list[int]:
        return self.tokenizer.encode(text, verbose=False) or [self.tokenizer.eos_token_id]

    def _plain_text(self, record: Record) -> str:
        if not record.name_of(self.text_column):
            wanted = f"{'; '.join(self.chat_columns)}; {self.prompt_column} and {self.response_column}"
            raise UserError(
                f"{record.where} has the columns {', '.join(record.cells)}, but needs {wanted}; or {self.text_column}"
            )
        return record.text(self.text_column)


def filled(record: Record, column: str) -> str:
    if record.name_of(column) and record.get(column) is None:
        raise UserError(f"{record.where}: {column} is missing")
    return record.text(column)


@contextmanager
def _naming(record: Record) -> Iterator[None]:
    """Puts the record's file and line in front of an error's message."""
    try:
        yield
    except UserError as error:
        raise UserError(f"{record.where}: {error}") from None


def _roles_of_changed_turns(messages: list[Message], text: str) -> Iterator[str]:
    """Gives the role of each turn whose words, or whose reasoning, are not in the text as they were written."""
    place = 0  # where the last turn was found, so that a long chat is searched once
    for message in messages:
        written = [message.get(key) for key in ("reasoning_content", "reasoning", "thinking", "content")]
        # Templates move the white space around reasoning.
        parts = [part.strip() for value in written if isinstance(value, str) for part in re.split("</?think>", value)]
        places = [found if (found := text.find(part, place)) >= 0 else text.find(part) for part in parts]
        place = max(place, *places)
        if min(places) < 0:
            yield message["role"]


def marked(example: Example, tokenizer: Any) -> Iterator[str]:
    """Gives the text, with what is trained on in brackets."""
    for is_trained, run in itertools.groupby(zip(example.trained, example.tokens, strict=True), lambda pair: pair[0]):
        text = tokenizer.decode([token for _, token in run])
        text = text if len(text) < 600 else f"{text[:300]} ... {text[-200:]}"
        yield f"[[{text}]]" if is_trained else text
