"""The accelerate-template command: cookiecutter, on the repository that came with this package."""

import sys
from pathlib import Path


def main() -> None:
    from cookiecutter.cli import main as cookiecutter

    package = Path(__file__).parent
    repository = package / "repository" if (package / "repository").is_dir() else package.parent
    cookiecutter([str(repository), *sys.argv[1:]], prog_name="accelerate-template")
