"""The run folder: its small files, its lock, and whether a config may continue the run that it holds."""

import errno
import fcntl
import itertools
import json
import os
import secrets
import shutil
import time
from collections.abc import Mapping
from contextlib import suppress
from functools import cached_property, partial
from pathlib import Path
from typing import Any, Literal

from ..config.loading import flat_values, load_config
from ..config.schema import Config, Data
from ..config.yaml import dump_yaml
from ..data.paths import data_checksum, is_run
from ..distributed.group import get_rank, get_world_size, is_main_process
from ..distributed.rendezvous import run_on_each, run_on_main
from ..errors import RunError, UserError
from ..files import sha256_of, strict_json, write_text
from ..log.console import note, warn
from ..project import warn_of_moved_files
from .checkpoint import BEST, LATEST, is_checkpoint, is_intact, list_checkpoints, require_intact, run_of, step_of
from .upgrade import FORMAT, data_checksums_of, require_known_format, upgrade_summary, upgrade_task_record

Json = dict[str, Any]
State = Literal["new", "unfinished", "changed", "finished"]
LOCK, REFERENCE = ".lock", "reference.safetensors"
# What a run replaces or deletes, and the folders in which it only adds to what is there.
WRITTEN = f"""
config.yaml task.json metrics.jsonl summary.json launches.jsonl launch-*.patch evaluations.jsonl trace.json {REFERENCE}
checkpoints best model.safetensors ema.safetensors pretrained media/**/step-* tensorboard/*/events.out.*
""".split()
ADDED_TO = ["code", "media", "tensorboard", "wandb"]
# The keys that a launch may change, as they leave the result alone.
FREE_KEYS = (
    *("run.", "log.", "eval.", "checkpoint.", "wandb.", "distributed."),
    *("data.workers", "data.worker_start", "data.test_path", "train.micro_batch_size", "train.compile"),
)
_runs_in_this_process = itertools.count(1)


class RunFolder:
    """Finds out what the folder of a config holds, and locks it. Nothing is written before `begin`. Collective.

    Only rank 0 looks for files that may not be there, as NFS would remember on the others that they were missing.
    """

    def __init__(self, config: Config) -> None:
        warn_of_moved_files()
        self.config, self._link = config, _restart_link()
        self.data = run_on_main(lambda: data_checksums(config.data))
        name, state = run_on_main(self._inspect)
        self.path, self.is_named = Path(name), bool(name)
        self.exists, self.has_changed = state != "new", state == "changed"
        self.is_finished = state == "finished" and not config.run.replay
        self.saved = read_task_record(self.path) if self.exists else {}
        self.checkpoint: Path | None = None  # the run's own, to go on from
        self.branch: Path | None = None  # another run's, to go on from
        self._lock: FolderLock | None = None
        self._names_before: set[str] | None = None  # in a folder that was there, but held no run
        if config.run.replay:
            self._find_start_of_replay(config.run.replay)
            return
        if self.exists and not self.is_finished:
            self._lock = FolderLock(self.path)
            try:
                self.checkpoint = self._find_checkpoint()
            except UserError:
                self.release()
                raise
        if config.run.branch_from and not (self.checkpoint or self.is_finished or config.train.overfit):
            self.branch = Path(config.run.branch_from).expanduser()
            run_on_main(partial(require_intact, self.branch, "run.branch_from"))

    @property
    def start(self) -> Path | None:
        """The checkpoint that this launch goes on from: the run's own, or its parent's."""
        return self.checkpoint or self.branch

    @cached_property
    def source(self) -> Json:
        """The task.json of the run that the weights will come from, if any."""
        if self.checkpoint:
            return self.saved
        if not (path := self.branch or self.config.train.init_from):
            return {}
        parent_config, record = read_run(run_of(Path(path).expanduser()))
        parent_data = data_checksums_of(record, self.config.data, self.data)
        warn_of_a_new_split(parent_config, self.config, parent_data["data.path"] != self.data["data.path"])
        if self.branch and (changes := list_changes(parent_config, self.config, parent_data, self.data)):
            note("\n  ".join(["this branch differs from its parent:", *changes]))
        return record

    @property
    def assets(self) -> Json | None:
        return self.source.get("assets")

    @property
    def origin(self) -> str | None:
        """The checkpoint that this run is a branch of."""
        return str(self.branch.resolve()) if self.branch else self.saved.get("branched_from")

    def begin(self, assets: Json, **facts: object) -> None:
        """Makes the folder if it is new, and writes task.json and config.yaml. Collective."""
        if not self.exists:
            try:
                self.path = self.path if self.is_named else create_run_dir()
                run_on_main(self._make)
            except OSError as error:
                raise UserError(f"run.dir: cannot make {error.filename}: {error.strerror}") from None
            self._lock = FolderLock(self.path)
        if not is_main_process():
            return
        if not self.exists and (self.path / "config.yaml").exists():
            raise UserError(f"another launch began a run in {self.path} just now")
        if self._link and self._link.resolve() != self.path.resolve():
            self._link.parent.mkdir(parents=True, exist_ok=True)
            self._link.unlink(missing_ok=True)
            self._link.symlink_to(self.path.resolve())
        self.write_json("task.json", {"data": self.data, "assets": assets, **facts})
        saved = self.config.model_dump(mode="json")
        saved["run"]["allow_changes"] = False  # consent is for one launch
        save_config(saved, self.path)

    def check(self) -> None:
        """Raises if the path no longer leads to the folder that was locked. Call it before writing."""
        if self._lock and not self._lock.is_in_place():
            advice = "To continue, give its new place as run.dir"
            raise RunError(f"{self.path} was moved or deleted, so this launch ends. {advice}")

    def write_json(self, name: str, content: Json) -> None:
        self.check()
        write_json(self.path / name, content)

    def write_failure(self, summary: Json) -> None:
        try:
            self.write_json("summary.json", summary)
        except OSError:  # a full disk has no room for a new file, but the old one's block is ours
            with (self.path / "summary.json").open("r+") as file:
                text = file.read().replace('"status": "running"', '"status":  "failed"')
                file.seek(0)
                file.write(text)

    def discard(self) -> None:
        """Takes back `begin`, for a new run that turned out to be a mistake before it had a result."""
        self.check()
        for path in [path for pattern in [*WRITTEN, *ADDED_TO, LOCK] for path in self.path.glob(pattern)]:
            if path.name not in (self._names_before or ()):
                shutil.rmtree(path) if path.is_dir() else path.unlink(missing_ok=True)
        if self._names_before is None:
            with suppress(OSError):  # the task has written something of its own
                self.path.rmdir()

    def release(self) -> None:
        if self._lock:
            self._lock.release()

    def _inspect(self) -> tuple[str, State]:
        name = self.config.run.dir or (str(self._link.resolve()) if self._link and self._link.exists() else "")
        if not name or self.config.train.overfit:
            return "", "new"
        path = Path(name).expanduser()
        try:
            return str(path), state_of_folder(path, self.config, self.data)
        except OSError as error:
            raise UserError(f"run.dir: cannot use {path}: {error.strerror}") from None

    def _make(self) -> None:
        if self.is_named and self.path.is_dir():
            self._names_before = set(os.listdir(self.path))
        self.path.mkdir(parents=True, exist_ok=True)

    def _find_checkpoint(self) -> Path | None:
        """Returns where to continue. The best checkpoint counts too, so that it is never ahead of the run."""
        folders = self._list_checkpoints()
        newest = _first_intact(folders)
        if folders and not newest:
            advice = "Restore one, or choose another run.dir to start again"
            raise UserError(f"every checkpoint of {self.path} is damaged. {advice}")
        run_on_main(lambda: _set_aside(folders[: folders.index(newest)]) if newest else self._require_no_result())
        return newest

    def _require_no_result(self) -> None:
        has_weights = (self.path / "model.safetensors").exists()
        if has_weights or read_json(self.path / "summary.json").get("status") in ("stopped", "finished"):
            advice = f"start a new run with train.init_from={self.path}" if has_weights else "choose another run.dir"
            raise UserError(f"{self.path} has no checkpoint to continue: {advice}")

    def _find_start_of_replay(self, step: int) -> None:
        if not self.exists or self.config.train.overfit:
            raise UserError("run.replay needs the folder of a run as run.dir, and no train.overfit")
        self.checkpoint = _first_intact([folder for folder in self._list_checkpoints() if step_of(folder) < step])
        if not self.checkpoint and (origin := self.origin):
            if step <= step_of(Path(origin)):
                raise UserError(f"step {step} is from before this branch: replay it in {run_of(Path(origin))}")
            self.branch = Path(origin)
            run_on_main(partial(require_intact, self.branch, "run.replay"))

    def _list_checkpoints(self) -> list[Path]:
        return list(map(Path, run_on_main(lambda: list(map(str, list_checkpoints(self.path, LATEST, BEST))))))


def _first_intact(folders: list[Path]) -> Path | None:
    """Each rank checks a share of the files. Collective."""
    for folder in folders:
        if all(run_on_each(partial(is_intact, folder, get_rank(), get_world_size()))):
            return folder
    return None


def _set_aside(damaged: list[Path]) -> None:
    for folder in damaged:
        warn(f"{folder} is damaged, so the run continues from before it")
        try:
            folder.rename(folder.with_name(f"damaged-{folder.name}-{time.time_ns()}"))
        except OSError as error:
            warn(f"cannot set {folder} aside: {error.strerror}")


def _restart_link() -> Path | None:
    """Returns the place of a link to the run folder, by which a restarted job finds it without run.dir."""
    number = next(_runs_in_this_process)
    suffix = f"-{number}" if number > 1 else ""
    if {"WANDB_SWEEP_ID", "WANDB_RUN_ID"} <= os.environ.keys():  # a trial keeps its id when an agent runs it again
        return Path("runs", f".wandb-{os.environ['WANDB_RUN_ID']}{suffix}")
    if name := os.environ.get("RUN_DIR_LINK"):  # from slurm/train.sbatch
        return Path(name + suffix)
    attempt = Path(os.environ.get("TORCHELASTIC_ERROR_FILE", ""))  # JOB/attempt_N/RANK/error.json
    return attempt.parents[2] / f"run{suffix}" if attempt.parent.parent.name.startswith("attempt_") else None


class FolderLock:
    """Keeps other launches out of a run folder, and checks that all ranks see the same one. Collective."""

    def __init__(self, run: Path) -> None:
        self.run = run
        probe = run_on_main(self._acquire)
        blind = sum(run_on_each(lambda: probe not in _fresh_listing(run)))
        if is_main_process():
            (run / probe).unlink()
        if blind:
            raise UserError(
                f"{blind} of {get_world_size()} processes cannot see {run}: "
                "run.dir must be on a file system that all machines share"
            )
        if not is_main_process():
            self._file = (run / LOCK).open()
        self._identity = os.fstat(self._file.fileno())

    def is_in_place(self) -> bool:
        with suppress(FileNotFoundError, NotADirectoryError):
            return os.path.samestat(self._identity, os.stat(self.run / LOCK))
        return False

    def release(self) -> None:
        self._file.close()

    def _acquire(self) -> str:
        """The system frees this kind of lock when its process dies, and loader workers do not inherit it."""
        try:
            self._file = (self.run / LOCK).open("a")
        except OSError as error:
            raise UserError(f"run.dir: cannot write in {self.run}: {error.strerror}") from None
        try:
            fcntl.lockf(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            if error.errno in (errno.EAGAIN, errno.EACCES):
                self.release()
                raise UserError(f"{self.run} is in use by another launch") from None
            warn(f"{self.run} cannot be locked ({error.strerror}), so take care to launch it only once")
        for leftover in self.run.glob(".partial-*"):
            with suppress(OSError):
                shutil.rmtree(leftover) if leftover.is_dir() else leftover.unlink()
        probe = self.run / f".partial-{secrets.token_hex(8)}"
        probe.touch()
        return probe.name


def _fresh_listing(folder: Path) -> list[str]:
    """Listing a folder makes NFS forget which names it did not find there, so this lists each one on the way."""
    names: list[str] = []
    for step in [*reversed(folder.absolute().parents), folder]:
        try:
            names = os.listdir(step)
        except OSError:
            names = []
    return names


def state_of_folder(path: Path, config: Config, data: dict[str, str]) -> State:
    """Tells what a folder holds for this config. Raises if it holds something else."""
    if is_checkpoint(path) and is_run(run := run_of(path)):
        raise UserError(f"run.dir: {path} is a checkpoint. Continue by run.dir={run}, or give it as run.branch_from")
    if not is_run(path):
        found = [file for pattern in WRITTEN for file in path.glob(pattern)] if os.path.isdir(path) else []
        if "assets" in read_json(path / "task.json"):  # of a launch that was killed before its next file
            found.remove(path / "task.json")
        if found:
            raise UserError(f"run.dir: {path} is not a run, and a run would overwrite its {found[0].relative_to(path)}")
        return "new"
    before, record = read_run(path)
    if config.run.branch_from and config.run.branch_from != before.run.branch_from:
        origin = str(Path(config.run.branch_from).expanduser().resolve())
        if origin != record["branched_from"]:
            raise UserError(f"run.branch_from starts a new run, but {path} holds another: choose a new run.dir")
    data_before = data_checksums_of(record, config.data, data)
    changes = list_changes(before, config, data_before, data)
    if changes and not config.run.allow_changes:
        advice = "Choose another run.dir or, if this is meant, add run.allow_changes=true."
        raise UserError("\n  ".join([f"{path} holds a run that differs:", *changes]) + f"\n{advice}")
    if changes:
        warn_of_a_new_split(before, config, data_before["data.path"] != data["data.path"])
        return "changed"
    if (summary := read_json(path / "summary.json")).get("status") != "finished" or config.run.replay:
        return "unfinished"
    if damaged := damaged_weights(path, summary):
        warn(f"{damaged[0]} is missing or damaged, so it is written again from the last checkpoint")
    return "unfinished" if damaged else "finished"


def data_checksums(data: Data) -> dict[str, str]:
    return {"data.path": data_checksum(data.path, data.streaming), "data.val_path": data_checksum(data.val_path)}


def list_changes(before: Config, now: Config, data_before: dict[str, str], data_now: dict[str, str]) -> list[str]:
    """Returns a line for each change that would alter the result. Data is compared by content, so it may move."""
    old, new = flat_values(before), flat_values(now)
    lines = []
    for key in old | new:
        has_other_content = key in data_now and data_before[key] != data_now[key]
        has_only_moved = data_now.get(key) and not has_other_content
        if old.get(key) != new.get(key) and not key.startswith(FREE_KEYS) and not has_only_moved:
            was, is_now = ("unset" if values.get(key) is None else values[key] for values in (old, new))
            lines.append(f"{key}: was {was}, is now {is_now}")
        elif has_other_content:
            lines.append(f"{key}: the content of {new[key]} {'changed' if data_now[key] else 'is missing'}")
    return lines


def warn_of_a_new_split(before: Config, now: Config, is_other_data: bool = False) -> None:
    """`is_other_data` tells that data.path has other content, which may be the old rows and some more."""
    is_new_draw = (now.seed, now.data.val_fraction) != (before.seed, before.data.val_fraction)
    if not now.data.val_path and (is_other_data or (is_new_draw and now.data.path == before.data.path)):
        cause = "the content of data.path" if is_other_data else "seed or data.val_fraction"
        warn(
            f"{cause} changed, so the hold-out has moved, and may hold rows that the weights were trained on. "
            "To keep it fixed, use data.val_path"
        )


def create_run_dir(root: str | Path = "runs", name: str = "") -> Path:
    """Makes a new folder in `root`, named for the time and `name`. Every rank gets the same one. Collective."""

    def create() -> str:
        stem, attempt = "-".join(filter(None, [time.strftime("%Y%m%d-%H%M%S"), name])), 1
        while True:
            folder = Path(root).expanduser() / (stem if attempt == 1 else f"{stem}-{attempt}")
            with suppress(FileExistsError):
                folder.mkdir(parents=True)
                return str(folder)
            attempt += 1

    return Path(run_on_main(create))


def as_dict(config: Any) -> Json:
    return dict(config) if isinstance(config, Mapping) else config.model_dump(mode="json")


def save_config(config: Any, folder: str | Path) -> None:
    """Writes a dict or a pydantic model to config.yaml in the folder, from rank 0."""
    if is_main_process():
        write_text(Path(folder).expanduser() / "config.yaml", dump_yaml(as_dict(config)))


def write_json(path: Path, content: Json) -> None:
    write_text(path, strict_json({"format": FORMAT, **content}, indent=2) + "\n")


def read_json(path: Path) -> Json:
    """Returns the content of a versioned file, or nothing if the file is missing or damaged."""
    try:
        content = json.loads(path.read_bytes())
    except (OSError, ValueError):
        return {}
    if not isinstance(content, dict) or "format" not in content:
        return {}
    require_known_format(content, path)
    return content


def read_task_record(run: Path) -> Json:
    """Returns task.json: the task's `assets`, the checksums of its `data`, and other facts of how it began."""
    if not {"assets", "data"} <= (record := read_json(run / "task.json")).keys():
        raise UserError(f"{run / 'task.json'} is missing or damaged")
    return upgrade_task_record(record)


def read_run(run: Path, overrides: list[str] | None = None) -> tuple[Config, Json]:
    """Returns a run's config, and its task.json."""
    if not os.path.isfile(run / "config.yaml"):
        raise UserError(f"{run} is not a run folder: it has no config.yaml")
    record = read_task_record(run)
    return load_config(overrides=overrides or [], base=run / "config.yaml"), record


def damaged_weights(run: Path, summary: Json, *names: str) -> list[Path]:
    """Returns those of a finished run's files of weights, or of the named ones, that are not as it wrote them."""
    checksums = upgrade_summary(summary, None)["checksums"]
    files = {run / name: known for name, known in checksums.items() if name in (names or checksums)}
    return [file for file, known in files.items() if not file.is_file() or (known and sha256_of(file) != known)]
