"""Generates projects from a copy of this repository."""

import shutil
import subprocess

import pytest

from tests.launching import ROOT, command

GIT = ["git", "-c", "user.name=test", "-c", "user.email=test@example.org"]


def commit(folder):
    for words in (["init"], ["add", "-A"], ["commit", "--allow-empty", "-m", "change"]):
        command(*GIT, *words, cwd=folder).ok()


@pytest.fixture
def repository(tmp_path):
    """This checkout's files, committed, and then used."""
    folder = tmp_path / "repository.git"
    listed = subprocess.check_output(["git", "ls-files", "-z", "-co", "--exclude-standard"], cwd=ROOT, text=True)
    for name in filter(lambda name: (ROOT / name).is_file(), listed.split("\0")):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / name, folder / name)
    commit(folder)
    for name in ("runs/old/summary.json", "configs/mine.yaml", "data/private.csv", "template/tasks/mine.py"):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text("private")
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
