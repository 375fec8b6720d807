"""The header before a run and the summary after it."""

from pathlib import Path
from typing import Any

from accelerate import Accelerator

from ...distributed.fsdp import is_fsdp
from ...log import logger
from ...log.console import say_summary
from ...modules import get_param_count
from ...store.folder import read_json
from .batches import Batches


def describe_layout(accelerator: Accelerator, batches: Batches, step: int) -> dict[str, Any]:
    return logger.describe_layout(accelerator, is_fsdp(batches.task), batches.shares(batches.settings.batch_size), step)


def announce_start(folder: Path, batches: Batches, layout: dict[str, Any]) -> None:
    logger.say_header(folder, layout, batches.settings.batch_size, get_param_count(batches.task))


def announce_end(folder: Path, command_to_continue: str = "") -> None:
    if summary := read_json(folder / "summary.json"):  # only the main process has written it by now
        say_summary(folder, summary, command_to_continue)
