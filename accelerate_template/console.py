"""Prints messages, from rank 0 only."""

import os
import sys
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import TextIO, TypeVar

from tqdm import tqdm

from .ranks import is_main_process, world_info_from_env
from .redaction import hide

T = TypeVar("T")
tqdm.monitor_interval = 0  # no thread


def say(text: str, file: TextIO | None = None) -> None:
    """Prints from the main process only."""
    if is_main_process() and world_info_from_env()[1] == 0:  # before the rendezvous, each process is a main one
        file = file or sys.stdout
        try:
            tqdm.write(hide(text), file)  # as the output is often kept in a file
            file.flush()
        except OSError:  # a closed terminal or pipe must not cost the checkpoint
            silence(file)


def warn(text: str) -> None:
    say(f"warning: {text}", sys.stderr)


def note(text: str) -> None:
    say(f"note: {text}")


def say_table(rows: Mapping[str, str]) -> None:
    """Prints rows as the header of a run has them. Those without text are left out."""
    if lines := [f"{name:<11} {text}" for name, text in rows.items() if text]:
        say("\n".join(lines))


def silence(file: TextIO) -> None:
    with suppress(OSError), open(os.devnull, "w") as nowhere:
        os.dup2(nowhere.fileno(), file.fileno())


def progress_bar(items: Iterable[T], what: str) -> Iterable[T]:
    """Shows a bar on a terminal when the work takes more than a moment."""
    return tqdm(items, what, file=sys.stdout, disable=not has_terminal(), delay=1, leave=False)


def has_terminal() -> bool:
    return is_main_process() and sys.stdout.isatty()
