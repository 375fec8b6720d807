"""Passes rows of metrics to wandb and other trackers from a thread, so that training never waits or fails with them."""

import html
import queue
import textwrap
import threading
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np

from ..utils import UserError, init_wandb, warn
from ..utils.console import say_table
from ..utils.errors import cause_of

Row = dict[str, Any]  # numbers, and the paths of text and pictures


class Mirror:
    name: str

    def __init__(self, earlier: Iterable[Row]) -> None:
        """`earlier` rows are sent first, so that a resumed run has one unbroken curve."""
        self.rows: queue.SimpleQueue[Row | None] = queue.SimpleQueue()
        self.thread = threading.Thread(target=self._send_all, args=[earlier], daemon=True)
        self.status = "running"
        try:
            if self._start():
                self.thread.start()
        except Exception as error:
            self._give_up(error)

    def log(self, row: Row) -> None:
        if self.thread.is_alive():
            self.rows.put(row)

    def finish(self, status: str = "finished", patience: float = 120) -> None:
        if self.thread.is_alive():
            self.status, patience = status, patience if status == "finished" else 3
            self.rows.put(None)
            self.thread.join(patience)
            if self.thread.is_alive():
                warn(f"{self.name} did not finish within {patience:g} s; metrics.jsonl is complete")

    def _send_all(self, earlier: Iterable[Row]) -> None:
        try:
            for rows in (earlier, iter(self.rows.get, None)):
                for row in rows:
                    self._send(row)
            self._end()
        except Exception as error:
            self._give_up(error)

    def _give_up(self, error: Exception) -> None:
        warn(f"going on without {self.name}: {cause_of(error)}")

    def _start(self) -> bool:
        raise NotImplementedError

    def _send(self, row: Row) -> None:
        raise NotImplementedError

    def _end(self) -> None:
        raise NotImplementedError


class WandbLog(Mirror):
    name = "wandb"

    def __init__(self, config: Any, folder: Path, job_type: str, earlier: Iterable[Row] = ()) -> None:
        self.config, self.folder, self.job_type = config, folder, job_type
        super().__init__(earlier)

    def _start(self) -> bool:
        self.run = init_wandb(self.config, self.folder, self.job_type)
        if self.run and self.job_type == "train":
            self.run.define_metric("*", step_metric="step")  # a task's own wandb.log moves wandb's step
            self.known_step = self.run.summary.get("step", 0) if self.run.resumed else 0
        if self.run and not self.run.offline:
            say_table({"wandb": self.run.url})
        return self.run is not None

    def _send(self, row: Row) -> None:
        if self.job_type == "train":
            if row["step"] <= self.known_step:
                return
            # wandb drops a row whose step is behind its own, so the row itself goes without one.
            self.run.log({}, step=row["step"], commit=False)
        self.run.log({key: _for_wandb(value) if isinstance(value, Path) else value for key, value in row.items()})

    def _end(self) -> None:
        is_preempted = self.status == "stopped" and bool(self.run.sweep_id)
        if is_preempted:  # with that mark and a status other than 0, the sweep gives the trial to an agent again
            self.run.mark_preempting()
        self.run.finish(int(is_preempted or self.status == "failed"))


def _for_wandb(file: Path) -> Any:
    import wandb

    if file.suffix == ".png":
        return wandb.Image(str(file))
    return wandb.Html(f"<pre>{html.escape(file.read_text('utf-8'))}</pre>")


class AccelerateLog(Mirror):
    """One of Accelerate's trackers. Each launch gives it the whole curve."""

    def __init__(self, name: str, folder: Path, earlier: Iterable[Row]) -> None:
        self.name, self.folder = name, folder
        super().__init__(earlier)

    def _start(self) -> bool:
        from accelerate import Accelerator

        for old in self.folder.glob(f"{self.name}/*/events.out.tfevents.*"):  # which may hold steps that run again
            old.unlink()
        accelerator = Accelerator(log_with=self.name, project_dir=self.folder / self.name)
        accelerator.init_trackers(self.folder.resolve().name)
        (self.tracker,) = accelerator.trackers
        return True

    def _send(self, row: Row) -> None:
        from PIL import Image

        numbers = {key: value for key, value in row.items() if isinstance(value, int | float) and key != "step"}
        self.tracker.log(numbers, step=row["step"])
        for key, file in row.items():
            if isinstance(file, Path) and file.suffix == ".txt":  # indented, or it would be read as Markdown
                self.tracker.log({key: textwrap.indent(file.read_text("utf-8"), "    ")}, step=row["step"])
            elif isinstance(file, Path) and hasattr(self.tracker, "log_images"):
                with Image.open(file) as image:
                    pixels = np.asarray(image.convert("RGB"))[None]
                layout = {"dataformats": "NHWC"} if self.name == "tensorboard" else {}
                self.tracker.log_images({key: pixels}, step=row["step"], **layout)

    def _end(self) -> None:
        self.tracker.finish()


def require_trackers(names: list[str]) -> None:
    """Accelerate would skip a missing one without a word."""
    from accelerate.tracking import LOGGER_TYPE_TO_CLASS, get_available_trackers

    for name in names:
        if name == "wandb" or name not in LOGGER_TYPE_TO_CLASS:
            known = ", ".join(sorted(LOGGER_TYPE_TO_CLASS.keys() - {"wandb"}))
            raise UserError(f"log.trackers takes {known}, but not {name}. wandb has its own section")
        if name not in map(str, get_available_trackers()):
            raise UserError(f"log.trackers: {name} is not installed: pip install {name}")
