"""The record of a run: metrics.jsonl, and the pictures and text in media/."""

import json
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from urllib.parse import quote, unquote

from ..console import say
from ..files import atomic_write, strict_json
from ..ranks import is_main_process
from ..remote import fetch, listing, url_of
from ..task import Task
from .display import ProgressDisplay, is_of_ema
from .trackers import AccelerateTracker, Row, Tracker, WandbTracker


class Logger:
    """Writes a run's lines from rank 0, and passes them on to the console and the trackers."""

    def __init__(self, run: Path, task: Task, step: int, check_folder: Callable[[], None]) -> None:
        """Drops the lines after the step."""
        config = task.config
        self.run, self.check_folder, self.display = run, check_folder, ProgressDisplay(task.run_info.done)
        self.sends_text = config.log.private_text or not task.has_private_text
        self.trackers: list[Tracker] = []
        self.file = None
        if is_main_process():
            earlier = list(map(self._for_trackers, _rewind(run, step)))
            self.file = (run / "metrics.jsonl").open("a", buffering=1)
            self.trackers += [AccelerateTracker(name, run, earlier) for name in config.log.trackers]
            self.trackers.append(WandbTracker(config, run, "train", earlier))

    def write(self, row: Row, done: float, is_final: bool = True) -> None:
        """Writes a step's line, and its text and pictures as files. Trackers get only a line that is final."""
        if self.file is None:
            return
        self.check_folder()
        media = {key: value for key, value in row.items() if isinstance(value, str | bytes)}
        numbers = {key: value for key, value in row.items() if key not in media}
        files = {key: _save_media(self.run, key, row["step"], content) for key, content in media.items()}
        self.file.write(strict_json(numbers) + "\n")
        for tracker in self.trackers if is_final else ():
            tracker.log(self._for_trackers(numbers | files))
        self.display.show(numbers, done)
        for key, text in media.items():
            if isinstance(text, str) and not is_of_ema(key):
                say(f"{key}:\n{text}\n")

    def _for_trackers(self, row: Row) -> Row:
        return {key: value for key, value in row.items() if self.sends_text or getattr(value, "suffix", "") != ".txt"}

    def close(self, status: str) -> None:
        self.display.close()
        for tracker in self.trackers:
            tracker.finish(status)
        if self.file:
            self.file.close()


def parse_row(line: bytes) -> Row | None:
    """Returns a line of metrics.jsonl, unless it is torn."""
    try:
        row = json.loads(line)
    except ValueError:
        return None
    return row if isinstance(row, dict) and isinstance(row.get("step"), int) else None


def read_lines(file: Path) -> list[bytes]:
    try:
        return fetch(file).read_bytes().splitlines()
    except (FileNotFoundError, NotADirectoryError):
        return []


def _rewind(run: Path, step: int) -> list[Row]:
    """Drops torn lines and all of the steps that will be run again, and returns the rest."""
    path = run / "metrics.jsonl"
    kept = [(line, row) for line in read_lines(path) if (row := parse_row(line)) and row["step"] <= step]
    with atomic_write(path) as partial:
        partial.write_bytes(b"".join(line + b"\n" for line, _ in kept))
    rows = {row["step"]: row for _, row in kept}
    for its_step, key, file in find_media(run):
        if its_step > step:
            file.unlink(missing_ok=True)
        elif its_step in rows:
            rows[its_step][key] = file
    return list(rows.values())


def copy_log(parent: Path, run: Path, step: int) -> None:
    """Gives a branch its parent's curve and media. Opening the log then cuts it at the step."""
    (run / "metrics.jsonl").write_bytes(b"\n".join(read_lines(parent / "metrics.jsonl")))
    for its_step, key, file in find_media(parent):
        if its_step <= step:
            _save_media(run, key, its_step, fetch(file).read_bytes(), file.suffix)


def _save_media(run: Path, key: str, step: int, content: str | bytes, suffix: str = ".png") -> Path:
    if isinstance(content, str):
        content, suffix = content.encode(errors="backslashreplace"), ".txt"
    names = [quote(name, safe=" ") if name.strip(".") else "%2E" * len(name) for name in key.split("/")]
    file = run.joinpath("media", *names, f"step-{step}{suffix}")
    file.parent.mkdir(parents=True, exist_ok=True)
    with atomic_write(file) as partial:
        partial.write_bytes(content)
    return file


def find_media(run: Path) -> Iterator[tuple[int, str, Path]]:
    """Gives each file of media/ with its step and its key."""
    in_the_store = listing(run / "media") if url_of(run) else {}
    for file in sorted({*(run / "media").rglob("step-*"), *in_the_store}):
        if found := re.fullmatch(r"step-(\d+)\.(png|txt)", file.name):
            yield int(found[1]), unquote(file.parent.relative_to(run / "media").as_posix()), file
