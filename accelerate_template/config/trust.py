"""Which names in a run's config may be imported and called, as the run may be someone else's."""

import hashlib
import importlib.util
import inspect
import os
import re
import shlex
import sys
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

import torch

from ..errors import LIBRARY_FOLDERS, UserError
from ..project import is_run, project_root
from .yaml import load_config_from_yaml

DOTTED = re.compile(r"^[\w-]+[.:/]\w")  # as a function's name begins
_of_runs: set[str] = set()  # text that this process has read from a run's config
_of_user: set[str] = set()  # and from the user's own configs and commands


def note_origin(value: object, is_of_a_run: bool) -> None:
    (_of_runs if is_of_a_run else _of_user).update(texts_in(value))


def texts_in(value: object) -> list[str]:
    if isinstance(value, dict | list):
        return [text for item in (value.values() if isinstance(value, dict) else value) for text in texts_in(item)]
    return [value] if isinstance(value, str) else []


def is_vouched_for(text: str) -> bool:
    """Tells whether the user has given the text: now, in an earlier launch, or in a config of the project."""
    if text not in _of_runs or text in _of_user or _mark_of(text).exists():
        return True
    for file in (project_root() / "configs").rglob("*.y*ml"):
        with suppress(UserError):
            note_origin(load_config_from_yaml(file), is_of_a_run=False)
    return text in _of_user


def remember_launch(texts: Iterable[str]) -> None:
    """Notes what the user has launched, so that their own run opens later."""
    with suppress(OSError):  # then the run asks for an override
        for text in filter(is_vouched_for, texts):
            _mark_of(text).parent.mkdir(parents=True, exist_ok=True, mode=0o700)
            _mark_of(text).touch()


def _mark_of(text: str) -> Path:
    state = Path(os.environ.get("XDG_STATE_HOME") or "~/.local/state").expanduser()
    return state / "accelerate-template" / "launched" / hashlib.sha256(os.fsencode(text)).hexdigest()[:32]


def may_import(name: str) -> bool:
    """Importing runs code too. So the module must be the project's or an installed one, and not the run's."""
    parts = name.replace(":", ".").split(".")
    if not all(map(str.isidentifier, parts)) or parts[0] in sys.stdlib_module_names or "__" in name:
        return False
    with suppress(ImportError, ValueError):
        if (spec := importlib.util.find_spec(parts[0])) and spec.origin:  # any plain folder is a package without one
            home = Path(spec.origin).parent
            return not any(is_run(home.joinpath(*parts[1:end])) for end in range(1, len(parts)))
    return False


def may_call(target: object) -> bool:
    if isinstance(target, type) and issubclass(target, torch.nn.Module | torch.optim.Optimizer):
        return True
    if not (inspect.isfunction(target) or inspect.isclass(target)):
        return False
    file = str(getattr(sys.modules.get(target.__module__), "__file__", ""))
    return file.startswith(f"{project_root()}{os.sep}") and not file.startswith(LIBRARY_FOLDERS)


class Untrusted(UserError):
    """A name that only a run's config has."""


def refusal(key: str, name: str) -> Untrusted:
    return Untrusted(
        f"{key}: the run names {name}, which this project does not define or use, and you have not launched. "
        f"If you trust it, give {shlex.quote(f'{key}={name}')} as an override"
    )
