"""A run's folder, its config file and its wandb run."""

import itertools
import os
import secrets
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from .files import write_text
from .processes import is_main_process
from .rendezvous import from_main
from .yaml_files import dump_yaml


def create_run_dir(root: str | Path = "runs", name: str = "") -> Path:
    """A new folder in `root`, named for the time and `name`. Every process gets the same one."""

    def create() -> str:
        stem = "-".join(filter(None, [time.strftime("%Y%m%d-%H%M%S"), name]))
        for attempt in itertools.count(1):
            folder = Path(root).expanduser() / (stem if attempt == 1 else f"{stem}-{attempt}")
            try:
                folder.mkdir(parents=True)
            except FileExistsError:
                continue
            break
        return str(folder)

    return Path(from_main(create))


def _as_dict(config: Any) -> dict[str, Any]:
    return dict(config) if isinstance(config, Mapping) else config.model_dump(mode="json")


def save_config(config: Any, folder: str | Path) -> None:
    """Writes a dict or a pydantic model to `config.yaml` in the folder."""
    if is_main_process():
        write_text(Path(folder).expanduser() / "config.yaml", dump_yaml(_as_dict(config)))


def init_wandb(config: Any, run_dir: str | Path, job_type: str = "train") -> Any:
    """Starts or resumes the folder's wandb run of this job type, by `config["wandb"]`, and never prompts.

    Returns None on all but the main process, and when wandb is disabled.
    """
    config, folder = _as_dict(config), Path(run_dir).expanduser().resolve()
    options = {key: value for key, value in config.get("wandb", {}).items() if value is not None}
    if (mode := options.pop("mode", "auto")) == "auto":
        mode = os.environ.get("WANDB_MODE", "auto")
    if mode == "disabled" or not is_main_process():
        return None
    os.environ.setdefault("WANDB_SILENT", "true")
    import wandb

    if mode != "offline":
        logged_in = wandb.login(prompt=False, verify=False)
        if mode == "online" and not logged_in:
            raise RuntimeError("wandb.mode=online needs a login: run `wandb login`")
        mode = "online" if logged_in else "offline"

    def run_id(job: str) -> str:
        file = folder / "wandb" / f"{job}.id"
        if not file.exists():
            file.parent.mkdir(parents=True, exist_ok=True)
            write_text(file, os.environ.get("WANDB_RUN_ID") or secrets.token_hex(6))  # a sweep agent sets the id
        return file.read_text().strip()

    return wandb.init(
        **{"name": folder.name if job_type == "train" else f"{folder.name}-{job_type}", **options},
        id=run_id(job_type),
        group=run_id("train"),
        job_type=job_type,
        config=config,
        dir=folder,
        mode=mode,
        resume="allow" if mode == "online" else None,
        allow_val_change=True,
        settings=wandb.Settings(console="off", init_timeout=30),
    )
