"""Where the user's project is, which the library never imports, and which folders are runs."""

import os
import sys
from pathlib import Path

__version__ = "0.4.0"


_packages: list[Path] = []  # the first is the one that is being run; another may lend it a task


def register_project(package: str, init_file: str) -> None:
    """Tells the library where a project is. Its package calls this in `__init__.py`, with `__name__` and `__file__`."""
    _packages.append(Path(init_file).absolute().parent)


def project_root() -> Path:
    """Returns the folder that holds train.py and configs/: that of the project's package, or else of the script."""
    if _packages:
        return _packages[0].parent
    beside_script = Path(sys.argv[0]).resolve().parent
    return beside_script if (beside_script / "configs" / "default.yaml").exists() else Path.cwd()


def package_files() -> list[Path]:
    return list(_packages[0].rglob("*.py")) if _packages else []


def is_run(folder: Path) -> bool:
    return os.path.exists(folder / "task.json") and os.path.exists(folder / "config.yaml")
