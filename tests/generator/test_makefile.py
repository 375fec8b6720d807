import shutil
import sys

import pytest

from tests.launching import ROOT, command
from tests.support.launches import program


@pytest.fixture
def make(tmp_path):
    """Runs make with a Python that begins with some code, and whose pip notes its arguments and fails."""
    for name in ("Makefile", "pyproject.toml", "constraints.txt"):
        shutil.copy(ROOT / name, tmp_path)
    pip = program(tmp_path, "pip", f'#!/bin/sh\necho "$@" >> {tmp_path}/asked; exit 1')

    def run(code, *words):
        python = f"""#!{sys.executable}
import os, platform, shutil, sys
{code}
exec(sys.argv[2]) if sys.argv[1] == "-c" else (os.makedirs(".venv/bin"), shutil.copy("{pip}", ".venv/bin"))
"""
        return command("make", f"PYTHON={program(tmp_path, 'python', python)}", *words, cwd=tmp_path)

    return run


@pytest.mark.parametrize(
    ("code", "words"),
    [
        ("sys.version_info = (3, 15, 0)", "PYTHON=python3"),
        ("platform.mac_ver, platform.machine = lambda: ['15.1'], lambda: 'x86_64'", "Apple silicon"),
        ("platform.mac_ver, platform.machine = lambda: ['13.6'], lambda: 'arm64'", "macOS 14"),
        ("platform.libc_ver = lambda: ('glibc', '2.17')", "glibc 2.28"),
    ],
)
def test_make_names_a_platform_that_has_no_torch_before_pip_runs(code, words, make, tmp_path):
    assert words in make(code, "demo").err and not (tmp_path / ".venv").exists()


def test_make_asks_for_another_build_and_leaves_no_half_made_venv(make, tmp_path):
    assert make("", "torch", "BUILD=cu126").statuses == [2] and not (tmp_path / ".venv").exists()
    assert "+cu126 --index-url" in (tmp_path / "asked").read_text()
    (tmp_path / ".venv").mkdir()  # the user's own
    assert make("", "demo").statuses == [2] and (tmp_path / ".venv").exists()
