"""A split's examples, tokenised once into the cache, and the header's account of what was left out of them."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ..console import progress_bar, say, say_table, warn
from ..data.hold_out import split_mask, split_source
from ..errors import UserError
from ..readers.cache import cached, remark
from ..readers.records import Record, Source
from ..readers.stream import Stream
from .examples import Encoder, Example, filled, marked
from .messages import Message, holds_turns, read_messages
from .task import ChatTask


class Encoded:
    """Records that are tokenised when they are asked for, as a stream's are."""

    def __init__(self, records: list[Record], encoder: Encoder) -> None:
        self.records, self.encoder = records, encoder

    def __len__(self) -> int:
        return len(self.records)

    def __getitem__(self, index: int) -> Example:
        return self.encoder(self.records[index])


class Examples:
    """All of a source, mapped from the cache. Set `rows` to choose a split. `encode` may give several for a record."""

    def __init__(
        self, source: Source, encoder: Encoder, key: object, encode: Callable[[Record], Sequence[Example]] | None = None
    ) -> None:
        def fill(folder: Path) -> list[tuple[int, str]]:
            equal_pairs = []
            with (folder / "tokens").open("wb") as tokens, (folder / "sizes").open("wb") as sizes:
                for row, record in enumerate(progress_bar(source, f"tokenising {source.path}")):
                    examples = encode(record) if encode else [encoder(record)]
                    for own, trained, was_cut in examples:
                        tokens.write(np.where(trained, own, ~own).tobytes())  # one without a loss has its bits flipped
                        sizes.write(np.array([len(own), was_cut, trained.sum()], np.int64).tobytes())
                    if len(examples) == 2 and np.array_equal(examples[0].tokens, examples[1].tokens):
                        equal_pairs.append((row, record.where))
                if not tokens.tell():
                    raise UserError(f"{source.path} is empty")
            account_for_text(source.path, encoder)
            return equal_pairs

        code = [file.read_bytes() for file in sorted(Path(__file__).parent.glob("*.py"))]
        folder, equal_pairs = cached([source.key, encoder.columns, encoder.limit, key, code], fill)
        self.equal_pairs: dict[int, str] = dict(equal_pairs)  # their files and lines, by their rows
        self.tokens = np.asarray(np.memmap(folder / "tokens", np.int32, "r"))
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


class Pairs:
    """Each item is two examples with one prompt: the chosen answer, and the rejected one."""

    def __init__(self, examples: Examples) -> None:
        self.examples = examples

    def __len__(self) -> int:
        return len(self.examples) // 2

    def __getitem__(self, index: int) -> tuple[Example, Example]:
        return self.examples[2 * index], self.examples[2 * index + 1]

    def identities(self) -> Iterator[bytes]:
        return (b"".join(answer.tokens.tobytes() for answer in self[index]) for index in range(len(self)))


def load_examples(task: ChatTask, split: str) -> Examples | Encoded | Stream:
    """Returns a split of chats, of prompts with responses, or of plain text, and says what is in it."""
    encoder = task.encoder
    if task.config.data.streaming and split in ("train", "val"):
        stream = Stream(task.config, lambda records: Encoded(records, encoder), encoder.columns)
        if split == "val":
            return Encoded(stream.validation_rows(), encoder)
        first_examples = list(map(encoder, stream.head))
        account_for_text(f"the start of {stream.source.path}", encoder)
        _show_example(first_examples, task.tokenizer)
        return stream
    source = Source(split_source(task.config, split), encoder.columns, with_totals=True)
    examples = Examples(source, encoder, _cache_key(task))
    examples.rows = np.flatnonzero(split_mask(task.config, split, len(examples)))
    _describe(examples, split, source, task)
    return examples


def load_pairs(task: ChatTask, split: str, chosen: str, rejected: str, drop_equal: bool = False) -> Pairs:
    """Returns a split of preferences, from the columns with these names, and says what is in it."""
    encoder = task.encoder
    source = Source(split_source(task.config, split), [encoder.prompt_column, chosen, rejected], with_totals=True)
    key = [_cache_key(task), chosen, rejected, encoder.learns_chats]
    examples = Examples(source, encoder, key, lambda record: encode_preference(encoder, record, chosen, rejected))
    is_kept = split_mask(task.config, split, len(examples) // 2)
    if equal := examples.equal_pairs:
        problem = f"{equal[min(equal)]}: the two answers are equal, at least after cutting to {encoder.limit} tokens"
        problem += f", and so are those of {len(equal) - 1:,} more rows" if len(equal) > 1 else ""
        if not drop_equal:
            raise UserError(f"{problem}. Raise task.max_length, or leave such rows out by task.drop_equal=true")
        remark(f"{problem}. They are left out")
        is_kept[list(equal)] = False
    examples.rows = np.flatnonzero(is_kept.repeat(2))
    _describe(examples, split, source, task)
    return Pairs(examples)


def encode_preference(encoder: Encoder, record: Record, *answer_columns: str) -> list[Example]:
    """Returns an example for each answer. They are cut alike, so that they keep the same prompt."""
    columns = [encoder.prompt_column, *answer_columns]
    if any(holds_turns(record.get(column)) for column in columns):
        chats = [_whole_chat(record, encoder.prompt_column, column) for column in answer_columns]
        shared = next((number for number, turns in enumerate(zip(*chats, strict=False)) if turns[0] != turns[1]), None)
        first = min(map(len, chats)) - 1 if shared is None else shared
        examples = [encoder.encode_chat(record, chat, first) for chat in chats]
        columns.append("tools")
    else:
        prompt, *answers = (filled(record, column) for column in columns)
        examples = [encoder.encode_pair(prompt, answer) for answer in answers]
    if not all(example.trained.any() for example in examples):
        raise UserError(f"{record.where}: {' and '.join(answer_columns)} must each end in a turn of the assistant")
    encoder.count_columns(record, *columns)
    longest = max(len(example.tokens) - int(example.trained.argmax()) for example in examples)
    return [encoder.cut(example, longest) for example in examples]


def _whole_chat(record: Record, prompt_column: str, answer_column: str) -> list[Message]:
    def turns(column: str, role: str) -> list[Message]:
        if holds_turns(record.get(column)):
            return read_messages(record, column)
        return [{"role": role, "content": filled(record, column)}]

    answer = turns(answer_column, "assistant")
    has_its_prompt = answer[0]["role"] != "assistant"  # as in UltraFeedback
    return answer if has_its_prompt else turns(prompt_column, "user") + answer


def account_for_text(name: str, encoder: Encoder) -> None:
    """Says which columns the encoder has used since it was last asked, and what it or the template left out."""
    unused = ", ".join(f"{column} (filled in {count:,} rows)" for column, count in encoder.unused.items())
    remark(f"{name}: the text is from {', '.join(encoder.used)}" + (f". Not used: {unused}" if unused else ""))
    for role, count in encoder.changed_turns.items():
        advice = ""
        if role == "assistant":
            advice = (
                ". If it hides earlier reasoning and you want that learnt, give each answer a row of its own that "
                'ends with it, with "weight": 0 on the earlier ones'
            )
        remark(f"{name}: the chat template changes or leaves out text in {count:,} turns of the {role}{advice}")
    for counter in (encoder.used, encoder.unused, encoder.changed_turns):
        counter.clear()


def _cache_key(task: ChatTask) -> object:
    uses_date = "strftime_now" in str(task.tokenizer.chat_template)
    return [task.assets["tokenizer"], uses_date and task.chat.today]


def _describe(examples: Examples, split: str, source: Source, task: ChatTask) -> None:
    trained, rows = examples.trained[examples.rows], examples.rows
    cut, empty = examples.was_cut[rows].sum(), (trained == 0).sum()
    about = f"{trained.sum():,} of {examples.lengths[rows].sum():,} tokens have a loss"
    if unanswered := (trained == 1).sum():  # only the end mark
        about += f"; {unanswered:,} have an empty answer"
    say_table({split: f"{about}; {cut:,} examples were cut, and {empty:,} have nothing to learn from"})
    if empty == len(rows):
        raise UserError(f"{source.path}: no {split} example has anything to learn from, such as an answer")
    if cut and "date" not in task.assets:
        warn(f"the run began under release 0.1, which cut long examples otherwise: {cut:,} {split} examples differ now")
    if split == "train":
        _show_example(map(examples.__getitem__, range(len(examples))), task.tokenizer)


def _show_example(examples: Iterable[Example], tokenizer: Any) -> None:
    if example := next((example for example in examples if example.trained.any()), None):
        say(f"an example, with the trained part in [[ ]]:\n{''.join(marked(example, tokenizer))}\n")
