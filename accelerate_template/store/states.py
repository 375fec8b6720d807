"""What a folder holds for a config: nothing, a run to go on with, or a finished one."""

import os
from pathlib import Path
from typing import Literal

from ..config.schema import Config
from ..console import warn
from ..errors import UserError
from ..project import is_run
from ..remote import local_path, name_of, url_of
from .changes import list_changes, refusal_of_changes
from .checkpoint import is_checkpoint, run_of
from .records import damaged_weights, read_json, read_run
from .storage import Bucket, storage_of

REFERENCE = "reference.safetensors"
State = Literal["new", "unfinished", "changed", "finished"]
# What a run replaces or deletes, and the folders in which it only adds to what is there.
WRITTEN = f"""
config.yaml task.json metrics.jsonl summary.json launches.jsonl evaluations.jsonl trace.json {REFERENCE}
checkpoints best orders model.safetensors ema.safetensors pretrained media/**/step-* tensorboard/*/events.out.*
""".split()
ADDED_TO = ["code", "media", "tensorboard", "wandb"]


def state_of_folder(path: Path, config: Config) -> State:
    """Tells what a folder holds for this config. Raises if it holds something else."""
    if is_checkpoint(path) and is_run(run := run_of(path)):
        raise UserError(f"run.dir: {path} is a checkpoint. Continue by run.dir={run}, or give it as run.branch_from")
    if not is_run(path):
        storage = storage_of(path)
        if isinstance(storage, Bucket):
            storage.open()
        found = (
            [file for pattern in WRITTEN for file in storage.glob(pattern)]
            if url_of(path) or os.path.isdir(path)
            else []
        )
        if "assets" in read_json(path / "task.json"):  # of a launch that was killed before its next file
            found.remove(path / "task.json")
        if found:
            raise UserError(f"run.dir: {path} is not a run, and a run would overwrite its {found[0].relative_to(path)}")
        return "new"
    before, record = read_run(path)
    if config.run.branch_from and config.run.branch_from != before.run.branch_from:
        origin = name_of(local_path(config.run.branch_from))
        if origin != record["branched_from"]:
            raise UserError(f"run.branch_from starts a new run, but {path} holds another: choose a new run.dir")
    changes = list_changes(before, config, record)
    if changes and not config.run.allow_changes:
        raise refusal_of_changes(path, changes)
    if changes:
        return "changed"
    if (summary := read_json(path / "summary.json")).get("status") != "finished" or config.run.replay:
        return "unfinished"
    if damaged := damaged_weights(path, summary):
        warn(f"{damaged[0]} is missing or damaged, so it is written again from the last checkpoint")
    return "unfinished" if damaged else "finished"
