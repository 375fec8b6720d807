"""What the releases stored, and the last one's project."""

import shutil
import subprocess

import pytest

from tests.launching import ROOT

LAST_RELEASE = "540c8ba05ccea84a547e8a317ed23fa534346557"


def stored(release, name):
    return ROOT / "tests" / "releases" / f"v0_{release}" / "runs" / name


def copy_of(release, name, run):
    """Returns the arguments that continue the copy."""
    shutil.copytree(stored(release, name), run)
    return [f"--config={run / 'config.yaml'}", f"run.dir={run}", "run.time_limit=null"]


def require_history():
    if subprocess.run(["git", "cat-file", "-e", LAST_RELEASE], cwd=ROOT, capture_output=True).returncode:
        pytest.skip("needs the repository's history")


@pytest.fixture(scope="session")
def released_project(tmp_path_factory):
    """The last release's scripts, tasks and configs, without its library."""
    require_history()
    folder = tmp_path_factory.mktemp("released")
    files = subprocess.check_output(
        ["git", "archive", LAST_RELEASE, "template", "configs", "data", ":(glob)*.py"], cwd=ROOT
    )
    subprocess.run(["tar", "-x", "-C", folder], input=files, check=True)
    (folder / "tests").symlink_to(ROOT / "tests")
    return folder


def something_to_predict(config, folder):
    if config == "image":
        from PIL import Image

        Image.new("L", (24, 24)).save(folder / "input.png")
        return folder / "input.png"
    source = ROOT / {"default": "data/digits.csv", "finetune": "data/numbers.jsonl"}.get(config, folder / "text.txt")
    (folder / f"input{source.suffix}").write_text("".join(source.read_text().splitlines(True)[:3]))
    return folder / f"input{source.suffix}"
