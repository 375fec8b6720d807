"""Passes metrics to wandb from a thread, so that training never waits for it or fails with it."""

import queue
import threading
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from ..config import Config
from ..utils import init_wandb
from .console import warn


class WandbLog:
    def __init__(self, config: Config, folder: Path, job_type: str, earlier: Iterable[dict[str, Any]] = ()) -> None:
        """`earlier` rows that wandb lacks are sent first, so that a resumed run has one unbroken curve."""
        self.rows: queue.SimpleQueue[dict[str, Any] | None] = queue.SimpleQueue()
        self.thread = threading.Thread(target=self._send, args=[earlier, job_type == "train"], daemon=True)
        self.exit_code = 0
        try:
            self.run = init_wandb(config, folder, job_type)
            if self.run:
                self.first_step = self.run.step
                self.thread.start()
        except Exception as error:
            self._give_up(error)

    def log(self, row: dict[str, Any]) -> None:
        if self.run:
            self.rows.put(row)

    def finish(self, patience: float, exit_code: int = 0) -> None:
        if self.thread.is_alive():
            self.exit_code = exit_code
            self.rows.put(None)
            self.thread.join(patience)
            if self.thread.is_alive():
                warn(f"wandb did not finish within {patience:g} s; metrics.jsonl is complete")

    def _send(self, earlier: Iterable[dict[str, Any]], by_step: bool) -> None:
        try:
            for rows in (earlier, iter(self.rows.get, None)):
                for row in rows:
                    if not by_step or row["step"] >= self.first_step:
                        self.run.log(row, step=row["step"] if by_step else None, commit=True)
            self.run.finish(self.exit_code)
        except Exception as error:
            self._give_up(error)

    def _give_up(self, error: Exception) -> None:
        self.run = None
        warn(f"going on without wandb: {(str(error) or type(error).__name__).splitlines()[0]}")
