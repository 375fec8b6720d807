"""Finds the assistant's turns in the text of any chat template.

A chat is rendered twice: as it is, and with a mark for each turn of the assistant. What stands between the marks is
then not the assistant's. That also works where a later turn changes how an earlier one looks, as with reasoning.
"""

import functools
import os
import re
from contextlib import suppress
from datetime import datetime
from typing import Any

from ..errors import UserError
from .messages import Message

MARK = "\ue000turn\ue001"
QUESTION, ANSWER = {"role": "user", "content": "?"}, {"role": "assistant", "content": MARK}


class ChatFormat:
    def __init__(self, tokenizer: Any, today: datetime) -> None:
        """Some templates print the date, which must not change under a run."""
        self.tokenizer, self.today = tokenizer, today
        added = sorted(tokenizer.get_added_vocab().keys() | set(tokenizer.all_special_tokens), key=len, reverse=True)
        self.special = re.compile(rf"\s*({'|'.join(map(re.escape, added))})")

    def render(self, messages: list[Message], tools: Any = None, asks: bool = False) -> str:
        """With `asks`, the text ends where the assistant would begin."""
        if not self.tokenizer.chat_template:
            raise UserError("the model has no chat template: use its instruct version, or set task.chat_template")
        options = {"tools": tools, "add_generation_prompt": asks, "strftime_now": self.today.strftime}
        try:
            return self.tokenizer.apply_chat_template(messages, tokenize=False, **options)
        except Exception as error:
            raise UserError(f"the chat template refuses this chat: {error}") from None

    def spans(self, messages: list[Message], tools: Any, trained: list[int]) -> tuple[str, list[tuple[int, int]]]:
        """The text, and where these messages are in it, each with its end mark."""
        text = self.render(messages, tools)
        for call in [call for index in trained for call in messages[index].get("tool_calls", [])]:
            if str(call["function"]["name"]) not in text:
                raise UserError("the chat template leaves tool calls out: set task.chat_template to one that has them")
        marked = [ANSWER if index in trained else message for index, message in enumerate(messages)]
        first, *others = self.render(marked, tools).split(MARK)
        pieces = [first, *(piece.removeprefix(self._end_mark(piece)) for piece in others)]
        pieces = [piece.removesuffix(self._around[0]) for piece in pieces[:-1]] + pieces[-1:]
        spans, start = [], len(pieces[0])
        for number, piece in enumerate(pieces[1:], 1):
            end = text.rfind(piece, start) if number == len(others) else self._find(piece, text, start)
            spans.append((start, end))
            start = end + len(piece)
        if len(spans) != len(trained) or not text.startswith(pieces[0]) or any(end < 0 for _, end in spans):
            raise UserError("the assistant's turns cannot be found in the text that the chat template gives")
        return text, spans

    def hidden_answers(self, messages: list[Message], tools: Any, trained: list[int]) -> list[int]:
        """Returns those of these answers that the template writes otherwise here than as a chat's last turn."""
        if not (trained and trained[0] < len(messages) - 1 and self._changes_earlier_answers):
            return []
        return self._differing(messages, tools, trained)

    def _differing(self, messages: list[Message], tools: Any, trained: list[int]) -> list[int]:
        (text, spans), found = self.spans(messages, tools, trained), []
        for number, (start, end) in zip(trained, spans, strict=True):
            own_text, [(own_start, own_end)] = self.spans(messages[: number + 1], tools, [number])
            if text[start:end].strip() != own_text[own_start:own_end].strip():
                found.append(number)
        return found

    @functools.cached_property
    def _changes_earlier_answers(self) -> bool:
        """Spares the other templates a rendering of each start of each chat."""
        answers = [{"content": "<think>a</think>b"}, {"content": "b", "reasoning_content": "a", "thinking": "a"}]
        with suppress(UserError):
            return any(self._differing([QUESTION, ANSWER | answer] * 2, None, [1, 3]) for answer in answers)
        return True

    def ends(self) -> list[int]:
        """The token that ends a turn, if there is one."""
        found = self.tokenizer.chat_template and self.special.match(self._around[1])
        return [self.tokenizer.convert_tokens_to_ids(found[1])] if found else []

    @functools.cached_property
    def _around(self) -> tuple[str, str]:
        """What the template adds before an answer, beyond what it asks with; and what it adds after one."""
        asked, (before, _, after) = self.render([QUESTION], asks=True), self.render([QUESTION, ANSWER]).partition(MARK)
        return before.removeprefix(asked) if before.startswith(asked) else "", after

    def _end_mark(self, following: str) -> str:
        found = self.special.match(self._around[1]) and self.special.match(following)
        return found[0] if found else os.path.commonprefix([self._around[1], following])

    def _find(self, piece: str, text: str, start: int) -> int:
        """An answer may quote what follows it, but hardly with an end mark in front."""
        mark = self._end_mark(self._around[1])
        return found + len(mark) if (found := text.find(mark + piece, start)) >= 0 else text.find(piece, start)
