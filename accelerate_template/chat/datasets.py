"""A split's examples, tokenised once into the cache, and the header's account of what was left out of them."""

from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ..config.schema import Config
from ..console import progress_bar, say, say_table, warn
from ..data.hold_out import digest_of, split_mask
from ..data.parts import split_source
from ..errors import UserError
from ..readers.cache import cached, remark
from ..readers.records import Record, Source
from ..readers.stream import Stream
from .examples import Encoder, Example, account_for_text, marked
from .task import ChatTask


class Encoded:
    """Records that are tokenised when they are asked for, as a stream's are."""

    def __init__(self, records: list[Record], encoder: Encoder) -> None:
        self.rows, self.encoder = [row for record in records for row in encoder.read(record)], encoder

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: int) -> Example:
        return self.encoder.encode(self.rows[index])[0]


class Examples:
    """All of a source, mapped from the cache, until `choose` takes a split. A record may give several examples."""

    def __init__(self, source: Source, task: ChatTask, answer_columns: Sequence[str] = ()) -> None:
        """With two columns, each record is a preference."""
        encoder = task.encoder

        def fill(folder: Path) -> list[tuple[int, str]]:
            equal_pairs = []
            with (folder / "tokens").open("wb") as tokens, (folder / "facts").open("wb") as facts:
                for number, record in enumerate(progress_bar(source, f"tokenising {source.path}")):
                    rows = [encoder.rows.read(record, answer_columns)] if answer_columns else encoder.read(record)
                    examples = [example for row in rows for example in encoder.encode(row)]
                    inputs = digest_of(rows[-1].inputs())
                    for own, trained, was_cut in examples:
                        tokens.write(np.where(trained, own, ~own).tobytes())  # one without a loss has its bits flipped
                        facts.write(np.array([len(own), was_cut, trained.sum(), number, inputs], np.uint64).tobytes())
                    if answer_columns and not all(example.trained.any() for example in examples):
                        problem = f"{' and '.join(answer_columns)} must each end in a turn of the assistant"
                        raise UserError(f"{record.where}: {problem}")
                    if answer_columns and np.array_equal(examples[0].tokens, examples[1].tokens):
                        equal_pairs.append((number, record.where))
                if not tokens.tell():
                    raise UserError(f"{source.path} is empty")
            account_for_text(source.path, encoder)
            return equal_pairs

        code = [file.read_bytes() for file in sorted(Path(__file__).parent.glob("*.py"))]
        uses_date = "strftime_now" in str(task.tokenizer.chat_template)
        reading = [encoder.columns, answer_columns, encoder.limit, encoder.rows.is_legacy, task.assets["tokenizer"]]
        folder, equal_pairs = cached([source.key, reading, uses_date and task.chat.today, code], fill)
        self.equal_pairs: dict[int, str] = dict(equal_pairs)  # their files and lines, by their records' numbers
        self.tokens = np.asarray(np.memmap(folder / "tokens", np.int32, "r"))
        facts = np.fromfile(folder / "facts", np.int64).reshape(-1, 5)
        self.lengths, self.was_cut, self.trained, self.records, inputs = facts.T
        self.digests = inputs[np.unique(self.records, return_index=True)[1]].view(np.uint64)
        self.ends, self.rows = self.lengths.cumsum(), np.arange(len(self.lengths))

    def choose(self, config: Config, split: str, left_out: Iterable[int] = ()) -> None:
        is_kept = split_mask(config, split, self.digests)
        is_kept[list(left_out)] = False
        self.rows = np.flatnonzero(is_kept[self.records])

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
        stream = Stream(
            task.config,
            lambda records: Encoded(records, encoder),
            encoder.columns,
            inputs_of=lambda record: encoder.rows.read(record, [encoder.rows.response_column]).inputs(),
        )
        if split == "val":
            return Encoded(stream.validation_rows(), encoder)
        encoder.forget_counts()
        first_examples = [encoder.encode(row)[0] for record in stream.head for row in encoder.read(record)]
        account_for_text(f"the start of {stream.source.path}", encoder)
        _show_example(first_examples, task.tokenizer)
        return stream
    source = Source(split_source(task.config, split), encoder.columns, with_totals=True)
    examples = Examples(source, task)
    examples.choose(task.config, split)
    _describe(examples, split, source, task)
    return examples


def load_pairs(task: ChatTask, split: str, chosen: str, rejected: str, drop_equal: bool = False) -> Pairs:
    """Returns a split of preferences, from the columns with these names, and says what is in it."""
    encoder = task.encoder
    source = Source(split_source(task.config, split), [encoder.rows.prompt_column, chosen, rejected], with_totals=True)
    examples = Examples(source, task, [chosen, rejected])
    if equal := examples.equal_pairs:
        problem = f"{equal[min(equal)]}: the two answers are equal, at least after cutting to {encoder.limit} tokens"
        problem += f", and so are those of {len(equal) - 1:,} more rows" if len(equal) > 1 else ""
        if not drop_equal:
            raise UserError(f"{problem}. Leave such rows out by task.drop_equal=true")
        remark(f"{problem}. They are left out")
    examples.choose(task.config, split, left_out=equal)
    _describe(examples, split, source, task)
    return Pairs(examples)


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
