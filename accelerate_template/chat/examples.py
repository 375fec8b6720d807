"""A row as tokens, with a mask of those to learn, and cut to a length."""

import bisect
import itertools
import re
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np

from ..errors import UserError
from ..readers.cache import remark
from ..readers.records import Record
from .messages import Message, read_tools
from .rows import Row, RowReader, split_off_system
from .turns import ChatFormat

HEADER = 8  # tokens; about what a template puts around a turn
LONGEST_TOKEN = 64  # characters; text further than so many for each token from what is kept is not tokenised


class Example(NamedTuple):
    tokens: np.ndarray
    trained: np.ndarray  # which of them the loss covers
    was_cut: bool = False


class Encoder:
    """It counts the turns that the template changes, by role, and in `lost` what cutting takes."""

    def __init__(self, chat: ChatFormat, rows: RowReader, limit: int, learns_chats: bool = False) -> None:
        self.chat, self.tokenizer, self.rows, self.columns = chat, chat.tokenizer, rows, rows.columns
        self.limit, self.learns_chats, self.reach = limit, learns_chats, LONGEST_TOKEN * max(limit, 512)
        self.changed_turns: Counter[str] = Counter()
        self.lost: Counter[str] = Counter()

    def forget_counts(self) -> None:
        for counter in (self.rows.used, self.rows.unused, self.changed_turns, self.lost):
            counter.clear()

    def read(self, record: Record) -> list[Row]:
        """Returns a row to fine-tune on, and one more for each answer that the template changes in hindsight."""
        row = self.rows.read(record, [self.rows.response_column])
        if not row.is_chat:
            return [row]
        turns, tools = row.prompt + row.answers[0], read_tools(record)
        with naming(record):
            hidden = self.chat.hidden_answers(turns, tools, _answers(turns, len(row.prompt)))
        rest = [turn | {"weight": 0} if number in hidden else turn for number, turn in enumerate(turns)]
        own = [Row(record, turns[:number], [[turns[number]]]) for number in hidden]
        has_more = not hidden or _answers(rest, len(row.prompt))
        return own + ([Row(record, row.prompt, [rest[len(row.prompt) :]])] if has_more else [])

    def encode(self, row: Row) -> list[Example]:
        """Returns an example for each answer. They are cut alike, so that they keep the same prompt."""
        examples, dropped, head = self._whole(row), 0, 0
        if row.is_chat:
            dropped, examples = self._without_early_turns(row, examples)
        if max(len(example.tokens) for example in examples) <= self.limit:
            return [finished(example._replace(was_cut=dropped > 0)) for example in examples]
        if row.is_chat and (system := split_off_system(row.prompt + row.answers[0])[0]):
            head = len(self._tokens("".join(turn["content"][: self.reach] for turn in system))) + HEADER
        longest = max(len(example.tokens) - int(example.trained.argmax()) for example in examples)
        return [finished(self._cut(example, longest, head)) for example in examples]

    def prompt(self, record: Record, room: int | None = None) -> list[int]:
        """Returns what the model should answer, in at most `room` tokens."""
        row = self.rows.read(record, [])
        if not (row.is_chat or self.learns_chats):
            return self.end_of(self._encode_prompt(self._ends(row.prompt)), room or self.limit)
        turns, tools = row.prompt if row.is_chat else [{"role": "user", "content": row.prompt}], read_tools(record)

        def tokens_without(dropped: range) -> list[int]:
            kept = [self._shortened(turn) for number, turn in enumerate(turns) if number not in dropped]
            with naming(record):
                return self._tokens(self.chat.render(kept, tools, asks=True))

        room = room or self.limit
        dropped = _fewest_to_drop(turns, len(turns), lambda dropped: len(tokens_without(dropped)) <= room)
        self.lost["turns"] += len(dropped)
        system = "".join(turn["content"][: self.reach] for turn in split_off_system(turns)[0])
        return self.end_of(tokens_without(dropped), room, len(self._tokens(system)) + HEADER if system else 0)

    def end_of(self, prompt: list[int], length: int, head: int = 0) -> list[int]:
        """Cuts a prompt in the middle. Its first `head` tokens, a system turn, stay if they leave a quarter."""
        if len(prompt) <= length:
            return prompt
        self.lost["tokens of prompts"] += len(prompt) - length
        start = (length + head) // 2 if head < length * 3 // 4 else length // 2
        return prompt[:start] + prompt[len(prompt) - length + start :]

    def _cut(self, example: Example, answer_length: int, head: int) -> Example:
        """The prompt gives way to the answer, down to a quarter of the length. Only then does that lose its end."""
        tokens, trained, _ = example
        first = int(trained.argmax())
        prompt = self.end_of(tokens[:first].tolist(), max(self.limit - answer_length, self.limit // 4, 1), head)
        answer = slice(first, first + self.limit - len(prompt))
        self.lost["tokens of answers"] += int(trained[answer.stop :].sum())
        tokens = np.array([*prompt, *tokens[answer]], np.int32)
        return Example(tokens, np.append(np.zeros(len(prompt), bool), trained[answer]), True)

    def _whole(self, row: Row, dropped: range = range(0)) -> list[Example]:
        if row.is_chat:
            return [self._encode_chat(row, row.prompt + answer, dropped) for answer in row.answers]
        if row.prompt is None:
            tokens = [*self._encode_prompt(row.answers[0][: self.reach]), self.tokenizer.eos_token_id]
            return [Example(np.array(tokens, np.int32), np.full(len(tokens), bool(row.answers[0].strip())))]
        asked, examples = self._encode_prompt(self._ends(row.prompt)), []
        for answer in row.answers:
            tokens = [*asked, *self._tokens(answer[: self.reach]), self.tokenizer.eos_token_id]
            examples.append(Example(np.array(tokens, np.int32), np.arange(len(tokens)) >= len(asked)))
        return examples

    def _without_early_turns(self, row: Row, examples: list[Example]) -> tuple[int, list[Example]]:
        """Returns how many turns go for the chats to fit, and their examples then."""

        def fits(examples: list[Example]) -> bool:
            return all(len(example.tokens) <= self.limit for example in examples)

        if fits(examples):
            return 0, examples
        turns = row.prompt + row.answers[0]
        end = len(row.prompt) if len(row.answers) > 1 else max(_answers(turns, len(row.prompt)), default=0)
        changed = self.changed_turns.copy()
        dropped = _fewest_to_drop(turns, end, lambda dropped: fits(self._whole(row, dropped)))
        examples, self.changed_turns = self._whole(row, dropped), changed
        self.lost["turns"] += len(dropped)
        return len(dropped), examples

    def _encode_chat(self, row: Row, turns: list[Message], dropped: range) -> Example:
        """Trains on the assistant's turns after the row's prompt."""
        trained = set(_answers(turns, len(row.prompt)))
        numbers = [number for number in range(len(turns)) if number not in dropped]
        kept = [self._shortened(turns[number]) for number in numbers]
        with naming(row.record):
            answers = [place for place, number in enumerate(numbers) if number in trained]
            text, spans = self.chat.spans(kept, read_tools(row.record), answers)
        # An answer that is only context may lose its reasoning, as it does when the model answers.
        own = [
            turn for number, turn in zip(numbers, kept, strict=True) if number in trained or turn["role"] != "assistant"
        ]
        self.changed_turns.update(_roles_of_changed_turns(own, text))
        return self._mark_spans(text, spans)

    def _mark_spans(self, text: str, spans: list[tuple[int, int]]) -> Example:
        found = self.tokenizer(text, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
        starts, ends = np.array(found["offset_mapping"], int).reshape(-1, 2).T
        ends, trained = np.maximum(ends, starts + 1), np.zeros(len(starts), bool)
        for start, end in spans:
            trained[np.searchsorted(ends, start, "right") : np.searchsorted(starts, end)] = True
        return Example(np.array(found["input_ids"], np.int32), trained)

    def _shortened(self, turn: Message) -> Message:
        content = turn["content"]
        return turn | {"content": content[: self.reach] if turn["role"] == "assistant" else self._ends(content)}

    def _ends(self, text: str) -> str:
        half = self.reach // 2
        return text if len(text) <= self.reach else text[:half] + text[-half:]

    def _tokens(self, text: str) -> list[int]:
        return self.tokenizer.encode(text, add_special_tokens=False, verbose=False)

    def _encode_prompt(self, text: str) -> list[int]:
        return self.tokenizer.encode(text, verbose=False) or [self.tokenizer.eos_token_id]


def _answers(turns: list[Message], first: int) -> list[int]:
    """Returns the numbers of the turns to learn."""
    return [n for n, turn in enumerate(turns) if n >= first and turn["role"] == "assistant" and turn.get("weight") != 0]


def _fewest_to_drop(turns: list[Message], end: int, fits_without: Callable[[range], bool]) -> range:
    """Returns turns from after the system turn up to a question, at most to the last one before `end`."""
    start = len(split_off_system(turns)[0])
    stops = [start] + [number for number in range(start + 1, end) if turns[number]["role"] == "user"]
    index = bisect.bisect_left(stops, True, hi=len(stops) - 1, key=lambda stop: fits_without(range(start, stop)))
    return range(start, stops[index])


def finished(example: Example) -> Example:
    example.trained[:1] = False  # nothing comes before it
    return example


@contextmanager
def naming(record: Record) -> Iterator[None]:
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


def account_for_text(name: str, encoder: Encoder, others_are: str = "Not used") -> None:
    """Says which columns the encoder has used since it was last asked, and what it or the template left out."""
    unused = ", ".join(f"{column} (filled in {count:,} rows)" for column, count in encoder.rows.unused.items())
    remark(f"{name}: the text is from {', '.join(encoder.rows.used)}" + (f". {others_are}: {unused}" if unused else ""))
    for role, count in encoder.changed_turns.items():
        remark(f"{name}: the chat template changes or leaves out text in {count:,} turns of the {role}")
    account_for_cuts(name, encoder)
    encoder.forget_counts()


def account_for_cuts(name: str, encoder: Encoder) -> None:
    if lost := ", ".join(f"{count:,} {what}" for what, count in encoder.lost.items() if count):
        remark(f"{name}: what is longer than {encoder.limit:,} tokens is cut, which takes {lost}")
