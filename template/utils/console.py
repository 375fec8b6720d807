"""What a script prints, only from the main process."""

import sys
from collections.abc import Iterable
from contextlib import suppress
from typing import Any, TypeVar

from tqdm import tqdm

from .processes import is_main_process

T = TypeVar("T")
tqdm.monitor_interval = 0  # no thread


def say(text: str, file: Any = None) -> None:
    if is_main_process():
        with suppress(OSError):  # a closed terminal must not cost the checkpoint
            tqdm.write(text, file or sys.stdout)
            (file or sys.stdout).flush()


def warn(text: str) -> None:
    say(f"warning: {text}", sys.stderr)


def note(text: str) -> None:
    say(f"note: {text}")


def say_table(rows: dict[str, str]) -> None:
    say("\n".join(f"{name:<11} {text}" for name, text in rows.items() if text))


def progress_bar(items: Iterable[T], what: str) -> Iterable[T]:
    """A bar appears on a terminal when the work takes more than a moment."""
    return tqdm(items, what, file=sys.stdout, disable=not has_terminal(), delay=1, leave=False)


def has_terminal() -> bool:
    return is_main_process() and sys.stdout.isatty()
