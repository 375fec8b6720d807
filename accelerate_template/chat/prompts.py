"""Prompts to sample from, each with its row, and the call of a reward function on what was sampled."""

import itertools
import math
import numbers
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple

from ..config.targets import resolve
from ..data.hold_out import digests_of, split_mask
from ..data.parts import split_source
from ..errors import RunError, UserError, cause_of
from ..readers.grids import fold
from ..readers.records import Source
from .examples import account_for_text
from .task import ChatTask

Reward = Callable[[str, dict[str, Any]], float]


class Prompt(NamedTuple):
    tokens: list[int]
    row: dict[str, Any]  # all of its columns
    where: str  # its file and line


class Columns(dict[str, Any]):
    """A row for a reward, which may spell a column in another case than the file does."""

    def __missing__(self, name: str) -> Any:
        return {fold(column): cell for column, cell in self.items()}[fold(name)]

    def get(self, name: str, default: Any = None) -> Any:
        with suppress(KeyError):
            return self[name]
        return default


def load_prompts(task: ChatTask, split: str, max_new_tokens: int) -> list[Prompt]:
    """Returns a split's prompts, cut so that each leaves room for its completion."""
    encoder, room = task.encoder, task.encoder.limit - max_new_tokens
    if room < 1:
        raise UserError(f"task.max_new_tokens leaves no room for a prompt within {encoder.limit} tokens")
    if task.config.data.streaming:
        raise UserError(f"{type(task).__name__} does not stream: leave out data.streaming")
    source = Source(split_source(task.config, split), encoder.columns, with_totals=True)
    if not (records := list(source)):
        raise UserError(f"{source.path} is empty")
    inputs = digests_of([encoder.rows.read(record, []).inputs() for record in records])
    encoder.forget_counts()
    records = list(itertools.compress(records, split_mask(task.config, split, inputs)))
    prompts = [Prompt(encoder.prompt(record, room), record.cells, record.where) for record in records]
    if split == "train" or any(encoder.lost.values()):
        account_for_text(f"the {split} rows of {source.path}", encoder, others_are="Only for the reward")
    return prompts


def find_reward(name: str) -> Reward:
    return resolve("task.reward", name)


def call_reward(reward: Reward, completion: str, prompt: Prompt) -> float:
    """Returns the reward. If it raises or is no finite number, the error names the row."""
    try:
        value: Any = reward(
            completion, Columns({name: cell if cell == cell else None for name, cell in prompt.row.items()})
        )
    except UserError as error:
        raise UserError(f"{prompt.where}: {error}") from None
    except Exception as error:
        problem = f"raised {type(error).__name__}: {cause_of(error)}"
        raise RunError(f"{prompt.where}: the reward {problem}, for the completion {completion[:200]!r}") from error
    value = value.item() if getattr(value, "ndim", None) == 0 else value
    if not (isinstance(value, numbers.Real) and math.isfinite(value)):
        problem = f"must be a finite number, but is {str(value)[:50]}"
        raise RunError(f"{prompt.where}: the reward {problem}, for the completion {completion[:200]!r}")
    return float(value)
