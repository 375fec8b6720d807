"""Claims a run folder: checks that it is this run's and not in use, and writes nothing until training can start."""

import itertools
import os
import shutil
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any

from ..config import Config
from ..data.files import is_run
from ..data.fingerprints import fingerprints_of, has_changed
from ..utils import UserError, create_run_dir, is_main_process, save_config, warn
from ..utils.rendezvous import from_main
from . import claims
from .changes import changes, warn_of_a_new_split
from .checkpoints import is_checkpoint, newest_intact, require_intact, run_of
from .files import damaged_weights, read_json, read_run, write_json

# What a run replaces or deletes, and the folders in which it only adds to what is there.
WRITTEN = """
config.yaml task.json metrics.jsonl summary.json launches.jsonl launch-*.patch evaluations.jsonl trace.json
checkpoints best model.safetensors ema.safetensors pretrained media/**/step-* tensorboard/*/events.out.*
""".split()  # noqa: SIM905
ADDED_TO = ["media", "tensorboard", "wandb"]
_runs_in_this_process = itertools.count(1)


class RunFolder:
    def __init__(self, config: Config) -> None:
        self.config = config
        self.link = _link()
        self.data = from_main(lambda: fingerprints_of(config.data))
        name, state = from_main(self._inspect)
        self.path = Path(name)
        self.saved = read_json(self.path / "task.json") if state != "new" else {}
        self.is_named, self.exists = bool(name), state != "new"
        self.is_finished, self.has_changed = state == "finished", state == "changed"
        self.checkpoint: Path | None = None
        if self.exists and not self.is_finished:
            claims.claim(self.path)
            self.checkpoint = newest = newest_intact(self.path)
            has_weights = (self.path / "model.safetensors").exists()
            has_ended = read_json(self.path / "summary.json").get("status") in ("stopped", "finished")
            if not newest and (has_weights or has_ended):
                self.release()
                advice = f"start a new run with train.init_from={name}" if has_weights else "choose another run.dir"
                raise UserError(f"{name} has no checkpoint to continue: {advice}")
        self.branch: Path | None = None  # the checkpoint of another run to go on from
        if config.run.branch_from and not (self.checkpoint or self.is_finished or config.train.overfit):
            self.branch = branch = Path(config.run.branch_from).expanduser()
            from_main(lambda: require_intact(branch, "run.branch_from"))

    @property
    def start(self) -> Path | None:
        """The checkpoint that this launch goes on from: the run's own, or its parent's."""
        return self.checkpoint or self.branch

    @cached_property
    def source(self) -> dict[str, Any]:
        """The task.json of the run that the weights will come from, if any."""
        if self.checkpoint:
            return self.saved
        if not (path := self.branch or self.config.train.init_from):
            return {}
        trained, saved = read_run(run_of(Path(path).expanduser()))
        warn_of_a_new_split(trained, self.config, has_changed("data.path", saved["data"], self.data))
        return saved

    @property
    def assets(self) -> dict[str, Any] | None:
        return self.source.get("assets")

    @property
    def origin(self) -> str | None:
        """The checkpoint that this run is a branch of."""
        return str(self.branch.resolve()) if self.branch else self.saved.get("branched_from")

    def begin(self, assets: dict[str, Any], **facts: Any) -> None:
        if not self.exists:
            self.found = set(os.listdir(self.path)) if self.is_named and self.path.is_dir() else None
            try:
                self.path = self.path if self.is_named else create_run_dir()
                from_main(lambda: self.path.mkdir(parents=True, exist_ok=True))
            except OSError as error:
                raise UserError(f"run.dir: cannot make {error.filename}: {error.strerror}") from None
            claims.claim(self.path)
        claims.require_own(self.path)
        if is_main_process():
            if not self.exists and (self.path / "config.yaml").exists():
                raise UserError(f"another launch began a run in {self.path} just now")
            if (link := self.link) and link.resolve() != self.path.resolve():
                link.parent.mkdir(parents=True, exist_ok=True)
                link.unlink(missing_ok=True)
                link.symlink_to(self.path.resolve())
            write_json(self.path / "task.json", {"data": self.data, "assets": assets, **facts})
            saved = self.config.model_dump(mode="json")
            saved["run"]["allow_changes"] = False  # consent is for one launch
            save_config(saved, self.path)

    def discard(self) -> None:
        """Takes back `begin`, for a new run that turned out to be a mistake before it had a result."""
        claims.require_own(self.path)
        for path in [path for pattern in [*WRITTEN, *ADDED_TO, claims.LOCK] for path in self.path.glob(pattern)]:
            if path.name not in (self.found or ()):
                shutil.rmtree(path) if path.is_dir() else path.unlink(missing_ok=True)
        if self.found is None:
            with suppress(OSError):  # the task has written something of its own
                self.path.rmdir()

    def release(self) -> None:
        claims.release(self.path)

    def _inspect(self) -> tuple[str, str]:
        link = self.link
        name = self.config.run.dir or (str(link.resolve()) if link and link.exists() else "")
        if not name or self.config.train.overfit:
            return "", "new"
        return str(path := Path(name).expanduser()), state_of(path, self.config, self.data)


def state_of(path: Path, config: Config, data: dict[str, str]) -> str:
    """Whether the run is "new", "unfinished", "changed" or "finished". Raises if the folder holds something else."""
    if is_checkpoint(path) and is_run(run := run_of(path)):
        raise UserError(f"run.dir: {path} is a checkpoint. Continue by run.dir={run}, or give it as run.branch_from")
    if not is_run(path):
        found = [each for pattern in WRITTEN for each in path.glob(pattern)] if os.path.isdir(path) else []
        if "assets" in read_json(path / "task.json"):  # of a launch that was killed before its next file
            found.remove(path / "task.json")
        if found:
            raise UserError(f"run.dir: {path} is not a run, and a run would overwrite its {found[0].relative_to(path)}")
        return "new"
    before, saved = read_run(path)
    if config.run.branch_from and config.run.branch_from != before.run.branch_from:
        origin = str(Path(config.run.branch_from).expanduser().resolve())
        if origin != saved.get("branched_from"):
            raise UserError(f"run.branch_from starts a new run, but {path} holds another: choose a new run.dir")
    changed = changes(before, config, saved["data"], data)
    if changed and not config.run.allow_changes:
        advice = "Choose another run.dir or, if this is meant, add run.allow_changes=true."
        raise UserError("\n  ".join([f"{path} holds a run that differs:", *changed]) + f"\n{advice}")
    if changed:
        warn_of_a_new_split(before, config, has_changed("data.path", saved["data"], data))
        return "changed"
    if (summary := read_json(path / "summary.json")).get("status") != "finished":
        return "unfinished"
    if damaged := damaged_weights(path, summary):
        warn(f"{damaged[0]} is missing or damaged, so it is written again from the last checkpoint")
    return "unfinished" if damaged else "finished"


def _link() -> Path | None:
    """A link to the run folder, by which a restarted job finds it without run.dir."""
    number = next(_runs_in_this_process)
    suffix = f"-{number}" if number > 1 else ""
    if {"WANDB_SWEEP_ID", "WANDB_RUN_ID"} <= os.environ.keys():  # a trial keeps its id when an agent runs it again
        return Path("runs", f".wandb-{os.environ['WANDB_RUN_ID']}{suffix}")
    if name := os.environ.get("RUN_DIR_LINK"):  # from slurm/train.sbatch
        return Path(name + suffix)
    attempt = Path(os.environ.get("TORCHELASTIC_ERROR_FILE", ""))  # JOB/attempt_N/RANK/error.json
    return attempt.parents[2] / f"run{suffix}" if attempt.parent.parent.name.startswith("attempt_") else None
