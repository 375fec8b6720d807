import json
import re
import sys
import tomllib
import zipfile

import pytest

from tests.launching import ROOT, command, launcher, summary
from tests.support.projects import (
    GIT,
    commit,
    cookiecutter,
    generate,
)

pytestmark = pytest.mark.slow


def contents(project):
    files = [path for path in project.rglob("*") if path.is_file() and path.suffix != ".png"]
    return {str(path.relative_to(project)): path.read_text("utf-8") for path in files}


def test_every_way_in_gives_the_same_files(repository, tmp_path):
    command("git", "archive", "--prefix=repository/", "-o", tmp_path / "all.zip", "HEAD", cwd=repository).ok()
    command("hatchling", "build", "-t", "wheel", "-d", tmp_path, cwd=repository).ok()
    zipfile.ZipFile(next(tmp_path.glob("*.whl"))).extractall(tmp_path / "site")
    installed = {
        "program": [sys.executable, "-c", "import accelerate_template as a; a.main()"],
        "cwd": tmp_path / "site",
    }

    files = contents(generate(repository, tmp_path / "path"))
    assert files == contents(generate(f"file://{repository}", tmp_path / "url"))
    assert files == contents(generate("all.zip", tmp_path / "zip", cwd=tmp_path))
    from_wheel = contents(generate(None, tmp_path / "wheel", **installed))
    assert from_wheel.pop("deep_sea/tasks/mine.py") and from_wheel == files  # a wheel has what it was built from
    assert "private" not in files.values() and "deep_sea/task.py" in files
    assert not re.search(
        "cookiecutter|accelerate.template|generator: (begin|end)|(?<!\\w)template(/|\\.\\w)", "".join(files.values())
    )
    assert "${{ github.ref }}" in files[".github/workflows/test.yml"]
    assert files["slurm/train.sbatch"] == (ROOT / "slurm/train.sbatch").read_text()


def test_cruft_carries_a_later_change_into_a_project(repository, tmp_path):
    answers = json.dumps({"project_name": "Deep Sea"})
    command("cruft", "create", repository, "--no-input", "--extra-context", answers, cwd=tmp_path).ok()
    commit(project := tmp_path / "deep-sea")
    with (repository / "template" / "task.py").open("a") as file:
        file.write("# see template.utils\n")
    command(*GIT, "commit", "-am", "later", cwd=repository).ok()
    command("cruft", "update", "-y", cwd=project).ok()
    assert (project / "deep_sea" / "task.py").read_text().endswith("# see deep_sea.utils\n")


@pytest.mark.parametrize("examples", ["all", "none", "blank"])
def test_a_project_is_clean_and_trains(examples, repository, run, tmp_path):
    name = "Deep Sea" if examples != "all" else "Études of a Very Long Name for Deep-Sea Research"
    odd = 'Zoë "Z" O\'Neil \\ 🌊'
    answers = [f"project_name={name}", f"examples={examples}", f"author={odd}", f"description={odd}"]
    project = generate(repository, tmp_path / "new", *answers, f"license={'none' if examples == 'all' else 'MIT'}")
    files = contents(project)
    about = tomllib.loads(files["pyproject.toml"])["project"]
    assert (about["authors"], about["description"]) == ([{"name": odd}], odd)
    assert (odd in files.get("LICENSE", "")) == ("license" in about) == (examples != "all")
    traces = re.findall(
        r"(?i)byol|fine-?tun|speedrun|transformers|pillow|muon|gpt|gymnasium|\blm\b", "".join(files.values())
    )
    assert bool(traces) == (examples == "all"), traces
    leftovers = re.findall(
        r"compat\b|release 0\.1|pyarrow|import datasets|datasets[>=]|tables/|TableTask", "".join(files.values())
    )
    assert bool(leftovers) == (examples != "blank"), leftovers
    for name, text in files.items():
        for link in re.findall(r"\]\((?!http)([\w./-]+)[)#]", text) if name.endswith(".md") else []:
            assert (project / name).parent.joinpath(link).exists(), (name, link)

    command("ruff", "check", cwd=project).ok()
    command("ruff", "format", "--check", cwd=project).ok()
    some = [] if examples == "blank" else ["-k", "can_be_turned_off"]  # which collects all, and needs their files
    command("pytest", *some, cwd=project).ok()
    command("lint-imports", cwd=project).ok()
    command(
        *(launcher("multi_cpu") if examples == "blank" else ["python", "train.py"]), f"run.dir={run}", cwd=project
    ).ok()
    assert summary(run)["metrics"]["val/accuracy"] >= 0.97
    if examples != "all":
        command("mypy", f"--cache-dir={ROOT / '.mypy_cache'}", cwd=project).ok()
    if examples == "none":  # with the released script, as after `cruft update`
        released = (ROOT / "tests/releases/v0_1/scripts/train.py").read_text()
        (project / "train.py").write_text(released.replace("from template.", "from deep_sea."))
        command("python", "train.py", "train.steps=5", cwd=project).ok()


@pytest.mark.parametrize("name", ["3D Vision", "class", "Torch", "json", "Data"])
def test_a_name_that_cannot_work_is_refused_before_anything_is_written(name, tmp_path):
    result = cookiecutter(ROOT, tmp_path / "new", f"project_name={name}")
    assert result.statuses != [0] and "choose another project_name" in result.err
    assert not list((tmp_path / "new").iterdir())
