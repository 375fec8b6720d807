"""Prepared data, kept by content beside the datasets library's cache."""

import inspect
import json
import shutil
from collections.abc import Callable
from contextvars import ContextVar
from pathlib import Path
from typing import Any

from filelock import FileLock

from ..data.cache import cache_entry, cache_root, note_once, writing_privately
from ..errors import UserError

_remarks: ContextVar[dict[str, None]] = ContextVar("remarks")


def remark(text: str) -> None:
    """A note on the data, which is printed once in a launch, even if the work that found it is in the cache."""
    _remarks.get({})[text] = None
    note_once(text)


def cached(key: Any, fill: Callable[[Path], Any]) -> tuple[Path, Any]:
    """A folder that `fill` wrote, and the JSON that it returned. One process fills it once, and others wait.

    The code is part of the key, so that editing the preparation never leaves stale data in use.
    """
    package = Path(__file__).parents[1]
    code = [Path(inspect.getfile(fill)), *sorted(package.glob("readers/*.py")), *sorted(package.glob("tables/*.py"))]
    folder = cache_entry([key, fill.__qualname__, [file.read_bytes() for file in code if file.exists()]])
    result = folder / ".result.json"
    try:
        if not result.exists():
            with writing_privately(), FileLock(folder.with_suffix(".lock")):
                if not result.exists():
                    _fill(folder, fill, result)
    except OSError as error:  # readers report their own
        problem = f"cannot write to the data cache {cache_root()}: {error.strerror or error}"
        raise UserError(f"{problem}. Set HF_DATASETS_CACHE to another folder") from error
    value, remarks = json.loads(result.read_text())
    for text in remarks:
        remark(text)
    return folder, value


def _fill(folder: Path, fill: Callable[[Path], Any], result: Path) -> None:
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()
    token = _remarks.set({})
    try:
        result.with_suffix(".partial").write_text(json.dumps([fill(folder), list(_remarks.get())]))
        result.with_suffix(".partial").rename(result)
    finally:
        _remarks.reset(token)
        if not result.exists():
            shutil.rmtree(folder, ignore_errors=True)
