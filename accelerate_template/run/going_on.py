"""The command that goes on after a fault, with the settings without which it would only meet that fault again."""

import math
import re

from ..data.fetching import OF_AN_EXAMPLE
from ..data.own_loader import OwnLoader
from ..distributed.shutdown import is_out_of_memory
from ..step.non_finite import Diverged
from .loop import Loop

SIZE = "train.micro_batch_size"


def how_to_go_on(loop: Loop, error: Exception, command: str, is_auto: bool) -> str:
    """Under train.micro_batch_size=auto the command stays, and the error carries the size for the run to remember."""
    settings: dict[str, object] = {}
    is_loading = not (loop.batch or loop.progress.is_pending)
    if is_out_of_memory(error):
        if not (settings := _halved(loop, is_auto)):
            return "No smaller micro-batch can help here. It takes more processes, FSDP or a larger device."
        if is_auto and SIZE in settings:
            vars(error)["micro_batch_size"] = settings.pop(SIZE)
    elif isinstance(error, Diverged) and isinstance(rate := loop.config.optim.get("lr"), float):
        settings = {"optim.lr": f"{rate / 10:g}", "run.allow_changes": "true"}
    elif is_loading and re.search(OF_AN_EXAMPLE, " ".join([str(error), *error.__notes__])):
        settings = {"data.max_bad_examples": 10 * loop.config.data.max_bad_examples or 10}
    return " ".join([f"to go on:   {command}", *(f"{key}={value}" for key, value in settings.items())])


def _halved(loop: Loop, is_auto: bool) -> dict[str, object]:
    """Returns the setting that would halve what is under way, if there is one that leaves the loss as it is."""
    loader, evaluator, train = loop.setup.loader, loop.setup.evaluator, loop.config.train
    if loop.gradients.has_gathered or evaluator.has_gathered or isinstance(loader, OwnLoader):
        return {}
    if loop.scoring.is_under_way and evaluator.own_batch_size:
        key, size = "eval.batch_size", evaluator.own_batch_size
    elif not (loop.is_in_a_pass or loop.scoring.is_under_way):
        return {}
    elif train.micro_batch_tokens and not is_auto:
        key, size = "train.micro_batch_tokens", train.micro_batch_tokens
    else:
        key, size = SIZE, len(loader.all_shares(loader.settings.batch_size)[0][0])
    return {key: math.ceil(size / 2)} if size > 1 else {}
