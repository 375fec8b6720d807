"""The project's code, as a launch sees it: its checksums, and a copy of what may be copied."""

import functools
import hashlib
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from ..console import warn
from ..errors import LIBRARY_FOLDERS
from ..files import shared_mode
from ..project import package_files, project_root
from ..redaction import holds_secret
from ..remote import fetch

KEPT_FILES = ["*.py", "configs/**/*.yaml", "pyproject.toml", "constraints.txt"]  # beside the project's package
LIBRARY = Path(__file__).parents[1]


class Code:
    """Files go by their names within the project, and are read once, so a later edit is not taken for this launch's."""

    def __init__(self, earlier_names: Iterable[str] = ()) -> None:
        """A resumed launch may import less than the last one did, as it need not prepare the data."""
        self.root = project_root()
        self.used = {name for name in earlier_names if not name.startswith(f"{LIBRARY.name}/")}
        self.checksums: dict[str, str] = {}
        self.copies: dict[str, bytes] = {}
        self.left_out: dict[str, str] = {}  # with the reason

    def look(self) -> None:
        """Takes in the modules that have been imported by now."""
        imported = _imported_files()
        self.used |= imported.keys()
        beside = [file for pattern in KEPT_FILES for file in self.root.glob(pattern)] + package_files()
        files = {str(file.relative_to(self.root)): file for file in beside}
        files |= {name: self.root / name for name in self.used} | imported
        new = {name: file for name, file in files.items() if name not in self.checksums and file.is_file()}
        root = self.root.resolve()
        inside = [name for name, file in new.items() if file.resolve().is_relative_to(root)]
        ignored = _ignored(inside)
        for name, file in new.items():
            self.checksums[name] = _checksum(content := file.read_bytes())
            if name not in inside:
                self.left_out[name] = "it is outside the project"
            elif name in ignored:
                self.left_out[name] = "git ignores it"
            elif holds_secret(content.decode(errors="replace"), is_python=name.endswith(".py")):
                self.left_out[name] = "it seems to hold a secret"
                warn(f"the run's copy of the code leaves out {name}, which seems to hold a secret")
            else:
                self.copies[name] = content

    def checksums_in_use(self) -> dict[str, str]:
        """Returns those of the script, of the project's imported modules, and of the library."""
        return {name: self.checksums[name] for name in sorted(self.used & self.checksums.keys())} | _of_library()

    def is_copied_in(self, folder: Path) -> bool:
        return all(
            (folder / name).is_file() and (folder / name).read_bytes() == self.copies[name] for name in self.copies
        )

    def copy_to(self, folder: Path) -> None:
        shutil.rmtree(folder, ignore_errors=True)
        for name, content in self.copies.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).touch(0o666 & shared_mode([self.root / name]))
            (folder / name).write_bytes(content)


def changed_since(run: Path, launch: dict[str, Any]) -> list[str]:
    """Returns the files that a launch used, and that are not the same in the project now."""
    then = launch.get("checksums")
    if then is None:  # up to format 3, only the copies tell
        names = [name for name in launch.get("code_files", []) if name not in launch["redacted"]]
        then = {
            name: _checksum(file.read_bytes())
            for name in names
            if (file := fetch(run / launch["code_folder"] / name)).is_file()
        }
    files = {name: project_root() / name for name in then if not name.startswith(f"{LIBRARY.name}/")}
    now = {name: _checksum(file.read_bytes()) for name, file in files.items() if file.is_file()} | _of_library()
    return [name for name in then if now.get(name, then[name]) != then[name]]


def name_files(names: list[str]) -> str:
    return ", ".join(names[:5]) + (f" and {len(names) - 5} more" if len(names) > 5 else "")


def git(*arguments: str, stdin: str = "") -> str | None:
    """Returns what git prints in the project, or None if it fails."""
    try:
        done = subprocess.run(["git", *arguments], input=os.fsencode(stdin), capture_output=True, cwd=project_root())
    except OSError:
        return None
    return os.fsdecode(done.stdout) if done.returncode in (0, 1) else None


def _ignored(names: list[str]) -> set[str]:
    if not names:
        return set()
    asking = ["check-ignore", "-z", "--stdin"]
    if (listed := git(*asking, stdin="\0".join(names))) is None and (project_root() / ".gitignore").exists():
        with tempfile.TemporaryDirectory() as empty:  # a new project has a .gitignore before it has a repository
            git("init", "--bare", "--template=", empty)
            listed = git(f"--git-dir={empty}", "--work-tree=.", *asking, stdin="\0".join(names))
        if listed is None:  # without git, take only what the run needs
            return {name for name in names if name.endswith(".py")} - _imported_files().keys()
    return set((listed or "").split("\0"))


def _checksum(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:12]


@functools.cache
def _of_library() -> dict[str, str]:
    files = sorted(LIBRARY.rglob("*.py"))
    return {str(file.relative_to(LIBRARY.parent)): _checksum(file.read_bytes()) for file in files}


def _imported_files() -> dict[str, Path]:
    """Returns the script and the project's imported modules, by their names within the project."""
    root = f"{project_root()}{os.sep}"
    modules = list(sys.modules)
    installed = {name for name in modules if "." not in name and _file_of(name).startswith(LIBRARY_FOLDERS)}
    files = [_file_of(name) for name in modules if name.partition(".")[0] not in installed]
    names = [file for file in files if file.startswith(root)] + [os.path.abspath(sys.argv[0])]
    return {
        name.removeprefix(root) if name.startswith(root) else os.path.basename(name): Path(name)
        for name in names
        if name.endswith(".py") and not name.startswith(LIBRARY_FOLDERS) and os.path.isfile(name)
    }


def _file_of(module_name: str) -> str:
    file = getattr(sys.modules.get(module_name), "__dict__", {}).get("__file__")
    return file if isinstance(file, str) else ""
