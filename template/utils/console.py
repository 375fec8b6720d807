"""What a script prints, only from the main process."""

import os
import sys
from collections.abc import Iterable
from contextlib import suppress
from typing import Any, TypeVar

from tqdm import tqdm

from .processes import is_main_process, world_info_from_env

T = TypeVar("T")
tqdm.monitor_interval = 0  # no thread


def say(text: str, file: Any = None) -> None:
    if is_main_process() and world_info_from_env()[1] == 0:  # before they have met, each process is a main one
        file = file or sys.stdout
        try:
            tqdm.write(text, file)
            file.flush()
        except OSError:  # a closed terminal or pipe must not cost the checkpoint
            silence(file)


def silence(file: Any) -> None:
    with suppress(OSError), open(os.devnull, "w") as nowhere:
        os.dup2(nowhere.fileno(), file.fileno())


def warn(text: str) -> None:
    say(f"warning: {text}", sys.stderr)


def note(text: str) -> None:
    say(f"note: {text}")


def say_table(rows: dict[str, str]) -> None:
    if lines := [f"{name:<11} {text}" for name, text in rows.items() if text]:
        say("\n".join(lines))


def progress_bar(items: Iterable[T], what: str) -> Iterable[T]:
    """A bar appears on a terminal when the work takes more than a moment."""
    return tqdm(items, what, file=sys.stdout, disable=not has_terminal(), delay=1, leave=False)


def has_terminal() -> bool:
    return is_main_process() and sys.stdout.isatty()
