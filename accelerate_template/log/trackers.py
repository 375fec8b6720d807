"""Passes rows of metrics to wandb and other trackers from a thread, so that training never waits or fails with them."""

import html
import json
import os
import queue
import secrets
import ssl
import sys
import textwrap
import threading
import urllib.error
import urllib.request
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from ..config import trust
from ..console import say_table, warn
from ..errors import UserError, cause_of
from ..files import write_text
from ..ranks import is_main_process
from ..redaction import hide_argument
from ..store.records import without_secrets

STOPPED_TIMEOUT = 3  # seconds that a run which is not finished waits for a tracker, as it may soon be killed
FINISH_TIMEOUT = 60  # seconds for wandb's own exit hook, which would otherwise outlast a job's time to requeue
Row = dict[str, Any]  # numbers, and the paths of text and pictures


class Tracker:
    """Sends rows from a thread. If that fails, the run warns and goes on without it."""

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

    def finish(self, status: str = "finished", timeout: float = 120) -> None:
        if self.thread.is_alive():
            self.status, timeout = status, timeout if status == "finished" else STOPPED_TIMEOUT
            self.rows.put(None)
            self.thread.join(timeout)
            if self.thread.is_alive():
                warn(f"{self.name} did not finish within {timeout:g} s; metrics.jsonl is complete")

    def _send_all(self, earlier: Iterable[Row]) -> None:
        try:
            self._start_in_thread()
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

    def _start_in_thread(self) -> None:
        pass

    def _send(self, row: Row) -> None:
        raise NotImplementedError

    def _end(self) -> None:
        raise NotImplementedError


class WandbTracker(Tracker):
    name = "wandb"

    def __init__(self, config: object, folder: Path, job_type: str, earlier: Iterable[Row] = ()) -> None:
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


class AccelerateTracker(Tracker):
    """One of Accelerate's trackers. Each launch gives it the whole curve."""

    def __init__(self, name: str, folder: Path, earlier: Iterable[Row]) -> None:
        self.name, self.folder = name, folder
        super().__init__(earlier)

    def _start(self) -> bool:
        from accelerate import Accelerator

        for old in self.folder.glob(f"{self.name}/*/events.out.tfevents.*"):  # which may hold steps that run again
            old.unlink()
        self.accelerator = Accelerator(log_with=self.name, project_dir=self.folder / self.name)
        return True

    def _start_in_thread(self) -> None:
        self.accelerator.init_trackers(self.folder.resolve().name)  # MLflow's active run belongs to a thread
        (self.tracker,) = self.accelerator.trackers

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
    """Refuses a tracker that is missing, which Accelerate would skip without a word."""
    if not names:
        return
    from accelerate.tracking import LOGGER_TYPE_TO_CLASS, get_available_trackers

    for name in names:
        if name == "wandb" or name not in LOGGER_TYPE_TO_CLASS:
            known = ", ".join(sorted(LOGGER_TYPE_TO_CLASS.keys() - {"wandb"}))
            raise UserError(f"log.trackers takes {known}, but not {name}. wandb has its own section")
        if name not in map(str, get_available_trackers()):
            raise UserError(f"log.trackers: {name} is not installed: pip install {name}")


def init_wandb(config: Any, run_dir: str | Path, job_type: str = "train") -> Any:
    """Starts or resumes the folder's wandb run of this job type, by `config["wandb"]`, and never prompts.

    Returns None on all but the main process, and when wandb is disabled.
    """
    config, folder = without_secrets(config), Path(run_dir).expanduser().resolve()
    options = {key: value for key, value in config.get("wandb", {}).items() if value is not None}
    if not is_main_process() or (mode := _wandb_mode(options.pop("mode", "auto"))) == "disabled":
        return None
    import wandb

    place = folder / "wandb" / "place.json"  # wandb would name the project after this clone's folder
    earlier = json.loads(place.read_bytes())["place"] if place.exists() else {}
    trust.note_origin(earlier, is_of_a_run=True)
    if job_type != "train" and not all(map(trust.is_vouched_for, trust.texts_in(earlier))):
        earlier = {}
    earlier = {key: earlier[key] for key in ("entity", "project") if key in earlier}
    with _arguments_without_secrets():  # which wandb records
        run = wandb.init(
            **{"name": folder.name if job_type == "train" else f"{folder.name}-{job_type}", **earlier, **options},
            id=_run_id(folder, job_type),
            group=_run_id(folder, "train"),
            job_type=job_type,
            config=config,
            dir=folder,
            mode=mode,
            resume="allow" if mode == "online" else None,
            allow_val_change=True,
            save_code=False,
            settings=wandb.Settings(console="off", init_timeout=30, finish_timeout=FINISH_TIMEOUT),
        )
    if mode == "online":
        write_text(place, json.dumps({"format": 1, "place": {"entity": run.entity, "project": run.project}}))
        trust.note_origin([run.entity, run.project], is_of_a_run=False)
        trust.remember_launch(trust.texts_in([run.entity, run.project]))
    return run


@contextmanager
def _arguments_without_secrets() -> Iterator[None]:
    arguments, sys.argv = sys.argv, list(map(hide_argument, sys.argv))
    try:
        yield
    finally:
        sys.argv = arguments


def _wandb_mode(asked: str) -> Any:
    if asked == "disabled" or (asked == "auto" and os.environ.get("WANDB_MODE") == "disabled"):  # spares the import
        return "disabled"
    os.environ.setdefault("WANDB_SILENT", "true")
    import wandb

    settings = wandb.setup().settings  # from WANDB_MODE, and from `wandb disabled` or `wandb offline`
    if asked == "offline" or (asked == "auto" and settings.mode != "online"):
        return "disabled" if asked == "auto" and settings.mode == "disabled" else "offline"
    is_logged_in = wandb.login(prompt=False, verify=False)
    if asked == "online" and not is_logged_in:
        raise RuntimeError("wandb.mode=online needs a login: run `wandb login`")
    if asked == "auto" and is_logged_in and not _server_answers(settings.base_url):
        warn(f"{settings.base_url} does not answer, so wandb is offline. Upload the run later with `wandb sync`")
        return "offline"
    return "online" if is_logged_in else "offline"


def _server_answers(url: str) -> bool:
    """wandb itself would try for as long as it may, and then have no record at all."""
    try:
        urllib.request.urlopen(url, timeout=3).close()
    except OSError as error:
        return isinstance(error, urllib.error.HTTPError) or isinstance(getattr(error, "reason", None), ssl.SSLError)
    return True


def _run_id(folder: Path, job_type: str) -> str:
    file = folder / "wandb" / f"{job_type}.id"
    if not file.exists():
        file.parent.mkdir(parents=True, exist_ok=True)
        of_an_agent = os.environ.get("WANDB_RUN_ID") if job_type == "train" else None
        write_text(file, of_an_agent or secrets.token_hex(6))
    return file.read_text().strip()
