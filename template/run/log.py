"""The record of a run: metrics.jsonl and media/, mirrored to the trackers and the console."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ..utils import is_main_process, say, strict_json
from ..utils.files import replacing
from .claims import require_own
from .display import Display
from .files import parse_row
from .media import find_media, save_media
from .trackers import AccelerateLog, Mirror, Row, WandbLog


class RunLog:
    """Only the main process writes."""

    def __init__(self, folder: Path, step: int, done: float, config: Any, trackers: Sequence[str] = ()) -> None:
        """`config` is for wandb, which records all of it."""
        self.folder, self.display = folder, Display(done)
        self.mirrors: list[Mirror] = []
        self.file = None
        if is_main_process():
            earlier = _rewind(folder, step)
            self.file = (folder / "metrics.jsonl").open("a", buffering=1)
            self.mirrors += [AccelerateLog(name, folder, earlier) for name in trackers]
            self.mirrors.append(WandbLog(config, folder, "train", earlier))

    def write(self, row: Row, done: float) -> None:
        """A step's one line. Text and pictures go to files of their own."""
        if self.file is None:
            return
        require_own(self.folder)
        media = {key: value for key, value in row.items() if isinstance(value, str | bytes)}
        numbers = {key: value for key, value in row.items() if key not in media}
        files = {key: save_media(self.folder, key, row["step"], content) for key, content in media.items()}
        self.file.write(strict_json(numbers) + "\n")
        for mirror in self.mirrors:
            mirror.log(numbers | files)
        self.display.show(numbers, done)
        for key, text in media.items():
            if isinstance(text, str) and not key.partition("/")[0].endswith("_ema"):
                say(f"{key}:\n{text}\n")

    def close(self, status: str) -> None:
        self.display.close()
        for mirror in self.mirrors:
            mirror.finish(status)
        if self.file:
            self.file.close()


def _rewind(folder: Path, step: int) -> list[Row]:
    """Drops torn lines and all of the steps that will be run again, and returns the rest."""
    path = folder / "metrics.jsonl"
    lines = path.read_bytes().splitlines() if path.exists() else []
    kept = [(line, row) for line in lines if (row := parse_row(line)) and row["step"] <= step]
    with replacing(path) as partial:
        partial.write_bytes(b"".join(line + b"\n" for line, _ in kept))
    rows = {row["step"]: row for _, row in kept}
    for its_step, key, file in find_media(folder):
        if its_step > step:
            file.unlink()
        elif its_step in rows:
            rows[its_step][key] = file
    return list(rows.values())
