"""Prepared data, kept by content beside the datasets library's cache."""

import hashlib
import inspect
import json
import os
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

from filelock import FileLock


def cache_root() -> Path:
    home = os.environ.get("HF_HOME") or Path(os.environ.get("XDG_CACHE_HOME", "~/.cache"), "huggingface")
    return Path(os.environ.get("HF_DATASETS_CACHE") or Path(home, "datasets")).expanduser() / "prepared"


def digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True, default=str).encode()).hexdigest()[:32]


def cached(key: Any, fill: Callable[[Path], Any]) -> tuple[Path, Any]:
    """A folder that `fill` wrote, and the JSON that it returned. One process fills it once, and others wait.

    The code is part of the key, so that editing the preparation never leaves stale data in use.
    """
    package = Path(__file__).parents[1]
    code = [Path(inspect.getfile(fill)), *sorted(package.glob("data/*.py"))]
    # readers: begin
    code += sorted(package.glob("tables/*.py"))
    # readers: end
    folder = cache_root() / digest([key, fill.__qualname__, [file.read_bytes() for file in code if file.exists()]])
    result = folder / ".result.json"
    if not result.exists():
        folder.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(folder.with_suffix(".lock")):
            if not result.exists():
                shutil.rmtree(folder, ignore_errors=True)
                folder.mkdir()
                result.with_suffix(".partial").write_text(json.dumps(fill(folder)))
                result.with_suffix(".partial").rename(result)
    return folder, json.loads(result.read_text())
