"""The wandb run that belongs to a run folder."""

import json
import os
import secrets
import ssl
import urllib.error
import urllib.request
from pathlib import Path
from typing import Any

from .console import warn
from .files import write_text
from .processes import is_main_process
from .runs import as_dict


def init_wandb(config: Any, run_dir: str | Path, job_type: str = "train") -> Any:
    """Starts or resumes the folder's wandb run of this job type, by `config["wandb"]`, and never prompts.

    Returns None on all but the main process, and when wandb is disabled.
    """
    config, folder = as_dict(config), Path(run_dir).expanduser().resolve()
    options = {key: value for key, value in config.get("wandb", {}).items() if value is not None}
    if not is_main_process() or (mode := _mode(options.pop("mode", "auto"))) == "disabled":
        return None
    import wandb

    place = folder / "wandb" / "place.json"  # wandb would name the project after this clone's folder
    earlier = json.loads(place.read_bytes())["place"] if place.exists() else {}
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
        settings=wandb.Settings(console="off", init_timeout=30),
    )
    if mode == "online":
        write_text(place, json.dumps({"format": 1, "place": {"entity": run.entity, "project": run.project}}))
    return run


def _mode(asked: str) -> Any:
    if "disabled" in (asked, asked == "auto" and os.environ.get("WANDB_MODE")):  # which spares the import
        return "disabled"
    os.environ.setdefault("WANDB_SILENT", "true")
    import wandb

    settings = wandb.setup().settings  # from WANDB_MODE, and from `wandb disabled` or `wandb offline`
    if asked == "offline" or (asked == "auto" and settings.mode != "online"):
        return "disabled" if asked == "auto" and settings.mode == "disabled" else "offline"
    is_logged_in = wandb.login(prompt=False, verify=False)
    if asked == "online" and not is_logged_in:
        raise RuntimeError("wandb.mode=online needs a login: run `wandb login`")
    if asked == "auto" and is_logged_in and not _answers(settings.base_url):
        warn(f"{settings.base_url} does not answer, so wandb is offline. Upload the run later with `wandb sync`")
        return "offline"
    return "online" if is_logged_in else "offline"


def _answers(url: str) -> bool:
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
