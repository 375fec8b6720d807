"""How the runs up to format 3 cut their examples, which they must go on doing: a long prompt loses its start."""

import sys

from ..readers.records import Record
from .examples import Encoder, Example, finished
from .rows import Row


class LegacyEncoder(Encoder):
    def read(self, record: Record) -> list[Row]:
        return [self.rows.read(record, [self.rows.response_column])]

    def encode(self, row: Row) -> list[Example]:
        examples = self._whole(row)
        longest = max(len(example.tokens) - int(example.trained.argmax()) for example in examples)
        return [finished(self._cut(example, longest, 0)) for example in examples]

    def prompt(self, record: Record, room: int | None = None) -> list[int]:
        return self.end_of(super().prompt(record, sys.maxsize), room or self.limit)

    def end_of(self, prompt: list[int], length: int, head: int = 0) -> list[int]:
        if len(prompt) <= length:
            return prompt
        self.lost["tokens of prompts"] += len(prompt) - length
        start = prompt[:1] if length > 1 and prompt[0] == self.tokenizer.bos_token_id else []
        return start + prompt[len(prompt) - length + len(start) :]

    def _cut(self, example: Example, answer_length: int, head: int) -> Example:
        """The first prompt keeps half of the length, and more if the answer is short."""
        if int(example.trained.argmax()) + answer_length <= self.limit:
            return example
        return super()._cut(example, min(answer_length, self.limit - self.limit // 2), head)
