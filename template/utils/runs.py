"""A run's folder and its config file."""

import itertools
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


def as_dict(config: Any) -> dict[str, Any]:
    return dict(config) if isinstance(config, Mapping) else config.model_dump(mode="json")


def save_config(config: Any, folder: str | Path) -> None:
    """Writes a dict or a pydantic model to `config.yaml` in the folder."""
    if is_main_process():
        write_text(Path(folder).expanduser() / "config.yaml", dump_yaml(as_dict(config)))
