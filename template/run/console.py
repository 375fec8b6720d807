"""What a run prints: a progress bar on a terminal, plain lines in a log, and only from the main process."""

import math
import sys
import time
from collections.abc import Iterable
from contextlib import suppress
from typing import Any, TypeVar

from tqdm import tqdm

from ..utils import is_main_process

T = TypeVar("T")
SECONDS_BETWEEN_LINES = 5
tqdm.monitor_interval = 0  # no thread


def say(text: str, file: Any = None) -> None:
    if is_main_process():
        with suppress(OSError):  # a closed terminal must not cost the checkpoint
            tqdm.write(text, file or sys.stdout)
            (file or sys.stdout).flush()


def warn(text: str) -> None:
    say(f"warning: {text}", sys.stderr)


def say_table(rows: dict[str, str]) -> None:
    say("\n".join(f"{name:<11} {text}" for name, text in rows.items()))


def progress_bar(items: Iterable[T], what: str) -> Iterable[T]:
    """A bar appears on a terminal when the work takes more than a moment."""
    return tqdm(items, what, file=sys.stdout, disable=not _has_terminal(), delay=1, leave=False)


def _has_terminal() -> bool:
    return is_main_process() and sys.stdout.isatty()


def number(value: float | None) -> str:
    return "nan" if value is None else f"{value:,.0f}" if 1e4 <= abs(value) < 1e9 else f"{value:.4g}"


def scores(metrics: dict[str, Any]) -> str:
    shown = []
    for key, value in metrics.items():
        if key == "train/loss" or key.startswith("val/"):
            ema = key.replace("val/", "val_ema/", 1)
            shown.append(
                f"{key} {number(value)}" + (f" (EMA {number(metrics[ema])})" if ema in metrics.keys() - {key} else "")
            )
    return "  ".join(shown)


class Display:
    def __init__(self, done: float) -> None:
        layout = "{percentage:3.0f}%|{bar}| {desc}, {remaining} left"
        hidden = not _has_terminal()
        self.bar = tqdm(total=1, initial=done, bar_format=layout, file=sys.stdout, disable=hidden, leave=False)
        self.last_line = -math.inf

    def show(self, row: dict[str, Any], done: float) -> None:
        speed = f"{number(row['speed/examples'])} examples/s" if "speed/examples" in row else ""
        if speed and not self.bar.disable:
            self.bar.desc = f"step {row['step']}, loss {number(row['train/loss'])}, {speed}"
            self.bar.update(done - self.bar.n)
        if "val/loss" in row or (self.bar.disable and time.monotonic() > self.last_line + SECONDS_BETWEEN_LINES):
            self.last_line = time.monotonic()
            say(f"step {row['step']} ({done:.0%})  {scores(row)}  {speed if self.bar.disable else ''}".rstrip())

    def close(self) -> None:
        with suppress(OSError):
            self.bar.close()
