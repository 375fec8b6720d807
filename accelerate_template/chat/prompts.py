"""Prompts to sample from, each with its row, and the call of a reward function on what was sampled."""

import math
import numbers
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from ..config.targets import resolve
from ..console import note
from ..data.hold_out import split_mask, split_source
from ..errors import RunError, UserError, cause_of
from ..readers.records import Source
from .task import ChatTask

Reward = Callable[[str, dict[str, Any]], float]


class Prompt(NamedTuple):
    tokens: list[int]
    row: dict[str, Any]  # all of its columns
    where: str  # its file and line


def load_prompts(task: ChatTask, split: str, max_new_tokens: int) -> list[Prompt]:
    """Returns a split's prompts, cut so that each leaves room for its completion."""
    encoder, room = task.encoder, task.encoder.limit - max_new_tokens
    if room < 1:
        raise UserError(
            f"task.max_new_tokens leaves no room for a prompt within the {encoder.limit} of task.max_length"
        )
    if task.config.data.streaming:
        raise UserError(f"{type(task).__name__} does not stream: leave out data.streaming")
    source = Source(split_source(task.config, split), encoder.columns, with_totals=True)
    if not (records := list(source)):
        raise UserError(f"{source.path} is empty")
    records = [records[row] for row in np.flatnonzero(split_mask(task.config, split, len(records)))]
    prompts = [Prompt(encoder.prompt(record), record.cells, record.where) for record in records]
    if cut := sum(len(prompt.tokens) > room for prompt in prompts):
        note(f"{cut:,} of the {len(prompts):,} {split} prompts lose their start, as only {room} tokens fit")
    return [prompt._replace(tokens=encoder.end_of(prompt.tokens, room)) for prompt in prompts]


def find_reward(name: str) -> Reward:
    return resolve("task.reward", name)


def call_reward(reward: Reward, completion: str, prompt: Prompt) -> float:
    """Returns the reward. If it raises or is no finite number, the error names the row."""
    try:
        value: Any = reward(completion, dict(prompt.row))
    except Exception as error:
        problem = f"raised {type(error).__name__}: {cause_of(error)}"
        raise RunError(f"{prompt.where}: the reward {problem}, for the completion {completion[:200]!r}") from error
    value = value.item() if getattr(value, "ndim", None) == 0 else value
    if not (isinstance(value, numbers.Real) and math.isfinite(value)):
        problem = f"must be a finite number, but is {str(value)[:50]}"
        raise RunError(f"{prompt.where}: the reward {problem}, for the completion {completion[:200]!r}")
    return float(value)
