"""A record as a prompt and its answers. Fine-tuning, DPO, GRPO and predict.py all read rows through this."""

import itertools
import os
from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

from ..errors import UserError
from ..readers.records import Record, Source
from .messages import Message, holds_turns, read_messages

WEIGHTS = {"0": 0, "0.0": 0, "false": 0, "1": 1, "1.0": 1, "true": 1, "": 1}


class Row(NamedTuple):
    """Either all is text, which is joined as it is, or all is turns, which go through the chat template."""

    record: Record
    prompt: Any  # of plain text, None
    answers: list[Any]  # each follows the prompt

    @property
    def is_chat(self) -> bool:
        return isinstance(self.prompt, list)

    def inputs(self) -> list[str]:
        """Returns what the model is given, by which the row is held out: the same in every form and task."""
        if not self.is_chat:
            return [self.answers[0] if self.prompt is None else self.prompt]
        turns = self.prompt + (self.answers[0] if len(self.answers) == 1 else [])
        return [turn["content"] for turn in turns if turn["role"] != "assistant"]


def holds_chats(path: str | None, settings: Any, streaming: bool) -> bool:
    """Goes by the first record."""
    chats, others = [settings.messages, "conversations"], [settings.prompt, getattr(settings, "chosen", "")]
    others.append(getattr(settings, "response", ""))
    return any(
        any(map(record.get, chats)) or any(holds_turns(record.get(column)) for column in others)
        for record in itertools.islice(Source(path, [*chats, *others], streaming=streaming), 1)
    )


class RowReader:
    """It counts each filled column in `used` or in `unused`. `is_legacy`, it reads as the releases up to 0.3 did."""

    def __init__(self, settings: Any, is_legacy: bool) -> None:
        self.chat_columns, self.prompt_column = [settings.messages, "conversations"], settings.prompt
        self.response_column = getattr(settings, "response", "response")
        self.text_column = getattr(settings, "text", "text")
        self.columns = [*self.chat_columns, self.prompt_column, self.response_column, self.text_column]
        self.is_legacy = is_legacy
        self.used: Counter[str] = Counter()
        self.unused: Counter[str] = Counter()

    def read(self, record: Record, answer_columns: Sequence[str]) -> Row:
        """Takes no column for a prompt alone, the response's for fine-tuning, or two for a preference."""
        used: list[str] = []
        row = self._read(record, list(answer_columns), used)
        names = set(map(record.name_of, used))
        for name in record.cells:
            if record.get(name) not in (None, "", []):
                (self.used if name in names else self.unused)[name] += 1
        return row

    def _read(self, record: Record, answer_columns: list[str], used: list[str]) -> Row:
        column = self._prompt_column(record, answer_columns)
        if column and column in self.chat_columns and len(answer_columns) < 2:
            turns = self._with_system(record, self._turns(record, column, "user", used), used, is_chat_column=True)
            is_open = turns[-1]["role"] != "assistant"
            if not answer_columns:  # the last answer is for the model to give
                return Row(record, turns if is_open else turns[:-1], [])
            if is_open and record.get(answer_columns[0]) and not self.is_legacy:
                turns += self._turns(record, answer_columns[0], "assistant", used)
            return Row(record, [], [turns])
        if column is None and len(answer_columns) < 2:
            text = self._plain_text(record, answer_columns)
            used.append(self.text_column)
            return Row(record, None, [text]) if answer_columns else Row(record, text.rstrip("\n"), [])
        deciding = answer_columns[: 0 if self.is_legacy and len(answer_columns) == 1 else None]
        if column in self.chat_columns or any(self._holds_turns(record, name) for name in [column, *deciding]):
            return self._read_chat(record, column, answer_columns, used)
        used += [*filter(None, [column]), *answer_columns]
        answers = [filled(record, name) for name in answer_columns]
        if column:
            return Row(record, filled(record, column), answers)
        shared = os.path.commonprefix(
            answers
        )  # of two whole texts, whose answers begin with the first word that differs
        prompt = shared[: max(shared.rfind(" "), shared.rfind("\n"), 0)]
        return Row(record, prompt, [answer.removeprefix(prompt) for answer in answers])

    def _read_chat(self, record: Record, column: str | None, answer_columns: list[str], used: list[str]) -> Row:
        prompt = self._turns(record, column, "user", used) if column and record.get(column) is not None else []
        answers = [self._turns(record, name, "assistant", used) for name in answer_columns]
        is_text = bool(column) and column not in self.chat_columns and not self._holds_turns(record, column)
        chats = [
            self._with_system(record, self._join(prompt, answer, is_text, len(answers)), used) for answer in answers
        ]
        if not chats:
            turns = self._with_system(record, prompt, used)
            return Row(record, turns[:-1] if turns[-1]["role"] == "assistant" else turns, [])
        if len(chats) == 1:
            first = min(len(self._with_system(record, prompt, used)), len(chats[0]) - 1) if prompt else 0
        else:
            differing = (number for number, (one, other) in enumerate(zip(*chats, strict=False)) if one != other)
            first = next(differing, min(map(len, chats)) - 1)
        if not first and (len(chats) > 1 or not prompt) and chats[0][0]["role"] == "assistant":
            filled(record, self.prompt_column)  # which raises
        return Row(record, chats[0][:first], [chat[first:] for chat in chats])

    def _join(self, prompt: list[Message], answer: list[Message], is_text: bool, answers: int) -> list[Message]:
        """An answer may repeat its prompt, with or without the system turn."""
        if self.is_legacy:
            return answer if answer[0]["role"] != "assistant" and answers == 2 else prompt + answer
        (system, asked), (own_system, rest) = split_off_system(prompt), split_off_system(answer)
        is_whole = not asked or rest[:1] == asked[:1] or (is_text and answer[0]["role"] not in ("assistant", "tool"))
        return (system or own_system) + (rest if is_whole else asked + rest)

    def _prompt_column(self, record: Record, answer_columns: list[str]) -> str | None:
        has_prompt = record.name_of(self.prompt_column)
        if len(answer_columns) == 2 and (record.get(self.prompt_column) is not None or self.is_legacy):
            return self.prompt_column if has_prompt else None
        has_answers = all(record.get(name) is not None for name in answer_columns)
        is_whole = isinstance(record.get(self.prompt_column), str) and has_answers
        for column in self.chat_columns:
            if record.get(column) is not None or (record.name_of(column) and not is_whole and len(answer_columns) < 2):
                return column
        needs_prompt = len(answer_columns) == 1 and record.name_of(answer_columns[0])
        return self.prompt_column if has_prompt or needs_prompt else None

    def _holds_turns(self, record: Record, column: str | None) -> bool:
        return column is not None and holds_turns(record.get(column), only_json=self.is_legacy)

    def _turns(self, record: Record, column: str, role: str, used: list[str]) -> list[Message]:
        used += [column, "tools"]
        if column not in self.chat_columns and not self._holds_turns(record, column):
            return [{"role": role, "content": filled(record, column)}]
        turns = read_messages(record, column)
        return turns if self.is_legacy else [_with_plain_weight(turn, record) for turn in turns]

    def _with_system(
        self, record: Record, turns: list[Message], used: list[str], is_chat_column: bool = False
    ) -> list[Message]:
        """ShareGPT has the system turn in a column of its own."""
        system, may_add = record.get("system"), is_chat_column or not self.is_legacy
        if not (may_add and system and isinstance(system, str) and turns and turns[0]["role"] != "system"):
            return turns
        used.append("system")
        return [{"role": "system", "content": system}, *turns]

    def _plain_text(self, record: Record, answer_columns: list[str]) -> str:
        if not record.name_of(self.text_column):
            wanted = "; ".join([*self.chat_columns, " and ".join([self.prompt_column, *answer_columns])])
            raise UserError(
                f"{record.where} has the columns {', '.join(record.cells)}, but needs {wanted}; or {self.text_column}"
            )
        return record.text(self.text_column)


def split_off_system(turns: list[Message]) -> tuple[list[Message], list[Message]]:
    """Returns the system turns at the start, and the others."""
    system = list(itertools.takewhile(lambda turn: turn["role"] in ("system", "developer"), turns))
    return system, turns[len(system) :]


def _with_plain_weight(turn: Message, record: Record) -> Message:
    if "weight" not in turn:
        return turn
    if (weight := WEIGHTS.get(str(turn["weight"]).strip().lower())) is None:
        raise UserError(f"{record.where}: a turn's weight should be 0 or 1, but is {str(turn['weight'])[:20]}")
    return turn | {"weight": weight}


def filled(record: Record, column: str) -> str:
    if record.name_of(column) and record.get(column) is None:
        raise UserError(f"{record.where}: {column} is missing")
    return record.text(column)
