"""The run folder of a config: what it holds, and where a launch goes on from."""

import itertools
import os
import secrets
import shutil
import time
from contextlib import suppress
from dataclasses import asdict
from functools import cached_property, partial
from pathlib import Path

from ..config.loading import stored_settings
from ..config.schema import Config, HoldOut
from ..console import note, warn
from ..data.paths import mode_of_data
from ..distributed.rendezvous import FAREWELL, attempt, barrier, run_on_each, run_on_main
from ..errors import RunError, UserError
from ..ranks import get_rank, get_world_size, is_main_process
from ..remote import as_url, leave_scratch, local_path, name_of, scratch, url_of
from .changes import current_checksums, data_checksums, inherited_hold_out, list_changes
from .checkpoint import BEST, LATEST, is_intact, list_checkpoints, require_intact, run_of, step_of
from .lease import Lease
from .lock import LOCK, FolderLock
from .records import Json, read_json, read_run, read_task_record, save_config, write_json
from .states import ADDED_TO, WRITTEN, State, state_of_folder
from .storage import Bucket, Storage, open_run
from .upgrade import FORMAT

_runs_in_this_process = itertools.count(1)


class AssetsAlone(Json):
    """A run's assets that come without its weights, as for a replay from its start."""


class RunFolder:
    """Finds out what the folder of a config holds. Collective.

    An unfinished run is locked, and its damaged checkpoints are set aside. Nothing else is written before `begin`.
    Only rank 0 looks for files that may not be there, as NFS would remember on the others that they were missing.
    """

    def __init__(self, config: Config) -> None:
        self.config, self._link = config, _restart_link()
        self.data: dict[str, str] = {}  # the checksums, once the task has shown which of its data it streams
        self.streamed: list[str] = []
        self._token = run_on_main(lambda: secrets.token_hex(8))  # of this launch
        has_url = any(map(as_url, [config.run.dir, config.run.branch_from, config.train.init_from]))
        self._copies = scratch(self._token) if has_url else None
        self._lock: FolderLock | None = None
        self._lease: Lease | None = None
        self.exists, self._has_begun = True, False
        try:
            self._open()
        except BaseException:
            self.release()
            self.close()
            raise

    def _open(self) -> None:
        config = self.config
        name, state = run_on_main(self._inspect)
        self.path, self.is_named = local_path(name, self._copies), bool(name)
        self.storage = self._open_storage(state)
        self.exists, self.has_changed = state != "new", state == "changed"
        self.is_finished = state == "finished" and not config.run.replay
        self.saved = read_task_record(self.path) if self.exists else {}
        self.checkpoint: Path | None = None  # the run's own, to go on from
        self.branch: Path | None = None  # another run's, to go on from
        self.changes: list[str] = []  # from the settings and the data that `start` was trained with
        self._names_before: set[str] | None = None  # in a folder that was there, but held no run
        if config.run.replay:
            self._find_start_of_replay(config.run.replay)
            self.changes = run_on_main(self._list_changes)
            return
        if self.exists and not self.is_finished:
            self._lock = None if self._lease else FolderLock(self.path)
            self.checkpoint = self._find_checkpoint()
        if config.run.branch_from and not (self.checkpoint or self.is_finished or config.train.overfit):
            self.branch = self._open_other(config.run.branch_from)
            run_on_main(partial(require_intact, self.branch, "run.branch_from"))
        self.changes = run_on_main(self._list_changes)

    def _open_storage(self, state: State) -> Storage:
        """On each machine, the first process fetches and sends for all."""
        self.is_sender = is_main_process()
        if not url_of(self.path):
            return Storage(self.path)
        is_read_only = state == "finished" or self.config.run.replay
        self._lease = self._lease or (None if is_read_only else Lease(self.path, self._token))
        bucket = Bucket(self.path, self._lease)
        bucket.open()
        with suppress(FileExistsError):
            (scratch(self._token) / "sender").touch(exist_ok=is_main_process())
            self.is_sender = True
        if self.is_sender and not is_read_only:
            bucket.fetch_for_training(is_main_process())
        barrier()
        return bucket

    def _open_other(self, name: str) -> Path:
        return open_run(name, self._copies)

    @cached_property
    def init_from(self) -> Path | None:
        return self._open_other(self.config.train.init_from) if self.config.train.init_from else None

    @property
    def start(self) -> Path | None:
        """The checkpoint that this launch goes on from: the run's own, or its parent's."""
        return self.checkpoint or self.branch

    @cached_property
    def source(self) -> Json:
        """The task.json of the run that the weights will come from, if any."""
        if self.checkpoint:
            return self.saved
        if not (path := self.branch or self.init_from):
            return {}
        return read_run(run_of(path))[1]

    def _list_changes(self) -> list[str]:
        step, earlier = self.saved.get("changed", [0, []])
        unsaved = earlier if self.checkpoint and step_of(self.checkpoint) == step else []  # of a launch that was killed
        if not (self.branch or self.has_changed):
            return unsaved
        before, record = read_run(run_of(self.branch) if self.branch else self.path)
        changes = list_changes(before, self.config, record)
        if self.branch and changes:
            note("\n  ".join(["this branch differs from its parent:", *changes]))
        return unsaved + changes

    @cached_property
    def hold_out(self) -> HoldOut:
        """That of the run, or of the one that its weights will come from. Collective."""
        is_own = self.checkpoint or self.is_finished or self.config.run.replay
        if not (path := self.path if is_own else self.branch or self.init_from):
            return self.config.hold_out
        before, record = read_run(run_of(path))
        if is_own and not self.has_changed:
            return before.hold_out

        def inherit() -> Json:
            data_before, data_now = data_checksums(record, self.config.data)
            return asdict(inherited_hold_out(before, self.config, data_before["data.path"] == data_now["data.path"]))

        return HoldOut(**run_on_main(inherit))

    def take_data_checksums(self, streamed: list[str]) -> None:
        """Takes the splits that are streamed. A run that goes on unchanged keeps its way. Collective."""
        self.streamed = self.source["streamed"] if self.start and not self.changes else streamed
        self.data = run_on_main(lambda: current_checksums(self.config.data, self.streamed))

    @property
    def first_format(self) -> int:
        """That of the release under which the run, or the one that it is a branch of, began."""
        record = self.source if self.start else self.saved if self.config.run.replay else {}
        return record.get("first_format", FORMAT)

    @property
    def has_moved_data(self) -> bool:
        stored, data = stored_settings(self.path), self.config.data
        return (stored["data.path"], stored["data.val_path"]) != (data.path, data.val_path)

    @property
    def assets(self) -> Json | None:
        return self.source.get("assets", AssetsAlone(self.saved["assets"]) if self.config.run.replay else None)

    @property
    def origin(self) -> str | None:
        """The checkpoint that this run is a branch of."""
        return name_of(self.branch) if self.branch else self.saved.get("branched_from")

    def begin(self, assets: Json, **facts: object) -> None:
        """Makes the folder if it is new, and writes task.json and config.yaml. Collective."""
        self._has_begun = True
        if not self.exists:
            try:
                self.path = self.path if self.is_named else create_run_dir()
                self.storage.run = self.path
                run_on_main(self._make)
                if self._lease:
                    self.path.mkdir(parents=True, exist_ok=True)
            except OSError as error:
                raise UserError(f"run.dir: cannot make {error.filename}: {error.strerror}") from None
            self._lock = None if self._lease else FolderLock(self.path)
        if not is_main_process():
            return
        if not self.exists and (self.path / "config.yaml").exists():
            raise UserError(f"another launch began a run in {self.path} just now")
        if self._link and self._link.resolve() != (target := self._link_target()).resolve():
            self._link.parent.mkdir(parents=True, exist_ok=True)
            self._link.unlink(missing_ok=True)
            self._link.symlink_to(target.resolve())
        own: Json = {"first_format": self.first_format, "data": self.data, "streamed": self.streamed}
        own["changed"] = [step_of(self.start) if self.start else 0, self.changes]
        self.write_json("task.json", own | {"assets": assets, **facts})
        saved = self.config.model_dump(mode="json")
        saved["run"]["allow_changes"] = False  # consent is for one launch
        save_config(saved, self.path)

    def _link_target(self) -> Path:
        """A copy is gone when the launch ends, and slurm/train.sbatch looks at the summary after that."""
        return self._link.with_name(f"{self._link.name}-summary") if self._link and self._lease else self.path

    def write_summary(self, summary: Json) -> None:
        self.write_json("summary.json", summary)
        if (target := self._link_target()) != self.path:
            target.mkdir(exist_ok=True)
            write_json(target / "summary.json", summary)

    def send(self, *names: str) -> None:
        """Sends these files to a bucket, or else all that have changed on any machine. Collective."""
        if self._lease and not names:
            if self.is_sender and not is_main_process():
                self.storage.send()
            barrier()
        if self._lease:
            run_on_main(lambda: self.storage.send(*names))

    def check(self) -> None:
        """Raises if the path no longer leads to the folder that was locked. Call it before writing."""
        if self._lease:
            self._lease.check()
        if self._lock and not self._lock.is_in_place():
            advice = "To continue, give its new place as run.dir"
            raise RunError(f"{self.path} was moved or deleted, so this launch ends. {advice}")

    def write_json(self, name: str, content: Json) -> None:
        self.check()
        write_json(self.path / name, content)

    def discard(self) -> None:
        """Takes back `begin`, for a new run that turned out to be a mistake before it had a result."""
        self.check()
        if self._lease:
            for name in ("summary.json", "config.yaml", "task.json"):  # nothing else is sent before a checkpoint
                self.storage.remove(self.path / name)
            self._has_begun = False
        for path in [path for pattern in [*WRITTEN, *ADDED_TO, LOCK] for path in self.path.glob(pattern)]:
            if path.name not in (self._names_before or ()):
                shutil.rmtree(path) if path.is_dir() else path.unlink(missing_ok=True)
        if self._names_before is None:
            with suppress(OSError):  # the task has written something of its own
                self.path.rmdir()

    def release(self) -> None:
        if self._lock:
            self._lock.release()

    def close(self) -> None:
        """Gives up a bucket's lease, and the local copies. Nothing can be sent after that."""
        if self._lease:
            leaves_nothing = not (self.exists or self._has_begun)
            attempt(partial(self._lease.release, remove=leaves_nothing), FAREWELL * 2)  # or else it runs out
        if self._copies:
            leave_scratch(self._copies)

    def _inspect(self) -> tuple[str, State]:
        name = self.config.run.dir or (str(self._link.resolve()) if self._link and self._link.exists() else "")
        if not name or self.config.train.overfit:
            return "", "new"
        if as_url(name):
            return name, self._claim(name)
        path = local_path(name)
        try:
            return str(path), state_of_folder(path, self.config)
        except OSError as error:
            raise UserError(f"run.dir: cannot use {path}: {error.strerror}") from None

    def _claim(self, url: str) -> State:
        (scratch(self._token) / "sender").touch()
        if (state := state_of_folder(open_run(url), self.config)) == "finished" or self.config.run.replay:
            return state
        self._lease = Lease(local_path(url, self._copies), self._token)
        self._lease.acquire()
        return state_of_folder(open_run(url), self.config)  # the last launch may have gone on meanwhile

    def _make(self) -> None:
        if self.is_named and self.path.is_dir():
            self._names_before = set(os.listdir(self.path))
        self.path.mkdir(parents=True, exist_ok=True)
        if not self._lease and (mode := mode_of_data(self.config.data.path, self.config.data.val_path)) != 0o777:
            with suppress(PermissionError):  # it is someone else's folder
                self.path.chmod(self.path.stat().st_mode & (mode | 0o7000))  # as the run quotes its data

    def _find_checkpoint(self) -> Path | None:
        """Returns where to continue. The best checkpoint counts too, so that it is never ahead of the run."""
        folders = self._list_checkpoints()
        newest = _first_intact(folders)
        if folders and not newest:
            advice = "Restore one, or choose another run.dir to start again"
            raise UserError(f"every checkpoint of {self.path} is damaged. {advice}")
        run_on_main(
            lambda: _set_aside(self.storage, folders[: folders.index(newest)]) if newest else self._require_no_result()
        )
        return newest

    def _require_no_result(self) -> None:
        has_weights = bool(self.storage.glob("model.safetensors"))
        if has_weights or read_json(self.path / "summary.json").get("status") in ("stopped", "finished"):
            advice = f"start a new run with train.init_from={self.path}" if has_weights else "choose another run.dir"
            raise UserError(f"{self.path} has no checkpoint to continue: {advice}")

    def _find_start_of_replay(self, step: int) -> None:
        if not self.exists or self.config.train.overfit:
            raise UserError("run.replay needs the folder of a run as run.dir, and no train.overfit")
        self.checkpoint = _first_intact([folder for folder in self._list_checkpoints() if step_of(folder) < step])
        if not self.checkpoint and (origin := self.origin):
            if step <= step_of(Path(origin)):
                raise UserError(f"step {step} is from before this branch: replay it in {run_of(local_path(origin))}")
            self.branch = self._open_other(origin)
            run_on_main(partial(require_intact, self.branch, "run.replay"))

    def _list_checkpoints(self) -> list[Path]:
        """By their names in the run, as each machine has a bucket's copy in a place of its own."""
        names = run_on_main(
            lambda: [f"{each.parent.name}/{each.name}" for each in list_checkpoints(self.path, LATEST, BEST)]
        )
        return [self.path / name for name in names]


def _first_intact(folders: list[Path]) -> Path | None:
    """Each rank checks a share of the files. Collective."""
    for folder in folders:
        if all(run_on_each(partial(is_intact, folder, get_rank(), get_world_size()))):
            return folder
    return None


def _set_aside(storage: Storage, damaged: list[Path]) -> None:
    for folder in damaged:
        warn(f"{folder} is damaged, so the run continues from before it")
        try:
            storage.remove(folder, keep_as=(aside := folder.with_name(f"damaged-{folder.name}-{time.time_ns()}")))
            folder.rename(aside)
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
