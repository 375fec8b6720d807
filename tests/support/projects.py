"""Generates projects from a copy of this repository."""

import shutil
import subprocess

import pytest

from tests.launching import ROOT, command
from tests.support.releases import require_history

GIT = ["git", "-c", "user.name=test", "-c", "user.email=test@example.org"]
MYPY = ["mypy", f"--cache-dir={ROOT / '.mypy_cache'}", "--disallow-untyped-defs"]  # other flags would void the cache


def commit(folder):
    for words in (["init"], ["add", "-A"], ["commit", "--allow-empty", "-m", "change"]):
        command(*GIT, *words, cwd=folder).ok()


@pytest.fixture(scope="session")
def shared_repository(tmp_path_factory):
    """This checkout's files, committed, and then used. Tests only read it."""
    folder = tmp_path_factory.mktemp("shared") / "repository.git"
    listed = subprocess.check_output(["git", "ls-files", "-z", "-co", "--exclude-standard"], cwd=ROOT, text=True)
    for name in listed.split("\0"):
        if (ROOT / name).is_file() and not name.startswith("tests/releases/"):
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, folder / name)
    commit(folder)
    for name in ("runs/old/summary.json", "configs/mine.yaml", "data/private.csv", "template/tasks/mine.py"):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text("private")
    return folder


@pytest.fixture
def repository(shared_repository, tmp_path):
    """A copy that a test may change."""
    return shutil.copytree(shared_repository, tmp_path / "repository.git")


@pytest.fixture
def history(shared_repository, tmp_path):
    """This repository's past, with the files of this checkout as its last commit."""
    require_history()
    command("git", "clone", "--no-checkout", ROOT, folder := tmp_path / "history").ok()
    command("bash", "-c", f"git archive HEAD | tar -x -C {folder}", cwd=shared_repository).ok()
    commit(folder)
    return folder


def cookiecutter(source, output, *answers, program=("cookiecutter",), **options):
    output.mkdir()
    home = {"HOME": str(output.parent / f"{output.name}-home")}
    words = [*program, *([source] if source else []), "--no-input", "-o", output, "project_name=Deep Sea", *answers]
    return command(*words, env=home | options.pop("env", {}), **options)


def generate(source, output, *answers, **options):
    cookiecutter(source, output, *answers, **options).ok()
    (project,) = output.iterdir()
    return project
