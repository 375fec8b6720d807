import json
import re
import shutil
import sys
import tomllib
import zipfile

import pytest

from tests.launching import ROOT, assert_close, command, curve, launcher, outcome, script, summary
from tests.support.projects import GIT, MYPY, commit, cookiecutter, generate
from tests.support.releases import copy_of, stored

pytestmark = pytest.mark.slow


def contents(project):
    files = [path for path in project.rglob("*") if path.is_file() and path.suffix != ".png"]
    return {str(path.relative_to(project)): path.read_text("utf-8") for path in files}


def test_every_way_in_gives_the_same_files(repository, tmp_path):
    command("git", "archive", "--prefix=repository/", "-o", tmp_path / "all.zip", "HEAD", cwd=repository).ok()
    command("hatchling", "build", "-t", "wheel", "-d", tmp_path, cwd=repository).ok()
    zipfile.ZipFile(next(tmp_path.glob("*.whl"))).extractall(tmp_path / "site")
    installed = {
        "program": [sys.executable, "-c", "import accelerate_template_generator as a; a.main()"],
        "cwd": tmp_path / "site",
    }

    files = contents(generate(repository, tmp_path / "path"))
    assert files == contents(generate(f"file://{repository}", tmp_path / "url"))
    assert files == contents(generate("all.zip", tmp_path / "zip", cwd=tmp_path))
    from_wheel = contents(generate(None, tmp_path / "wheel", **installed))
    assert from_wheel.pop("deep_sea/tasks/mine.py") and from_wheel == files  # a wheel has what it was built from
    assert "private" not in files.values() and "deep_sea/utils/ema.py" in files
    library = {name: files.pop(name) for name in list(files) if name.startswith("accelerate_template/")}
    assert library == {
        f"accelerate_template/{name}": text for name, text in contents(repository / "accelerate_template").items()
    }
    traces = r"cookiecutter|_generator\b|generator: (begin|end)|# in a project|(?<![\w-])template(/|\.\w)"
    assert not re.search(traces, "".join(files.values()))
    assert "linguist-vendored" in files[".gitattributes"]
    assert "${{ github.ref }}" in files[".github/workflows/test.yml"]
    assert files["slurm/train.sbatch"] == (ROOT / "slurm/train.sbatch").read_text()


def test_cruft_carries_a_later_change_into_a_project(repository, tmp_path):
    answers = json.dumps({"project_name": "Deep Sea"})
    command("cruft", "create", repository, "--no-input", "--extra-context", answers, cwd=tmp_path).ok()
    commit(project := tmp_path / "deep-sea")
    with (repository / "template" / "utils" / "ema.py").open("a") as file:
        file.write("# see template.utils\n")
    command(*GIT, "commit", "-am", "later", cwd=repository).ok()
    command("cruft", "update", "-y", cwd=project).ok()
    assert (project / "deep_sea" / "utils" / "ema.py").read_text().endswith("# see deep_sea.utils\n")


@pytest.mark.parametrize("examples", ["all", "none", "blank"])
def test_a_project_is_clean_and_trains(examples, shared_repository, run, tmp_path):
    name = "Deep Sea" if examples != "all" else "Études of a Very Long Name for Deep-Sea Research"
    odd = 'Zoë "Z" O\'Neil \\ 🌊'
    answers = [f"project_name={name}", f"examples={examples}", f"author={odd}", f"description={odd}"]
    project = generate(
        shared_repository, tmp_path / "new", *answers, f"license={'none' if examples == 'all' else 'MIT'}"
    )
    files = {name: text for name, text in contents(project).items() if not name.startswith("accelerate_template/")}
    folders = {name for name in ("readers", "tables", "chat") if (project / "accelerate_template" / name).exists()}
    assert folders == {"all": {"readers", "tables", "chat"}, "none": {"readers", "tables"}, "blank": set()}[examples]
    own_code = [text for name, text in files.items() if name.endswith(".py") and not name.startswith("tests/")]
    assert "".join(own_code).count("\n") < 1000 or examples != "blank"
    about = tomllib.loads(files["pyproject.toml"])["project"]
    assert (about["authors"], about["description"]) == ([{"name": odd}], odd)
    assert (odd in files.get("LICENSE", "")) == ("license" in about) == (examples != "all")
    files["docs/streaming.md"] = re.sub("pyarrow|pillow", "", files["docs/streaming.md"])  # which its recipes install
    traces = re.findall(
        r"(?i)byol|fine-?tun|speedrun|transformers|pillow|muon|gpt|gymnasium|\blm\b", "".join(files.values())
    )
    assert bool(traces) == (examples == "all"), traces
    leftovers = re.findall(r"pyarrow|import datasets|datasets[>=]|tables/|TableTask", "".join(files.values()))
    assert bool(leftovers) == (examples != "blank"), leftovers
    for name, text in files.items():
        for link in re.findall(r"\]\((?!http)([\w./-]+)[)#]", text) if name.endswith(".md") else []:
            assert (project / name).parent.joinpath(link).exists(), (name, link)

    command("ruff", "check", cwd=project).ok()
    command("ruff", "format", "--check", cwd=project).ok()
    if examples == "blank":  # the others' tests and types are this repository's own, which has them checked
        command("pytest", cwd=project).ok()
        command(*MYPY, cwd=project).ok()
        command(*launcher("multi_cpu"), f"run.dir={run}", cwd=project).ok()
        check_what_only_needs_a_blank_project(project, tmp_path)
    else:
        script("train.py", f"run.dir={run}", project=project).ok()
    assert summary(run)["metrics"]["val/accuracy"] >= 0.97


def check_what_only_needs_a_blank_project(project, tmp_path):
    schedules = project / "deep_sea/utils/schedules.py"
    script("train.py", "train.steps=20", "run.dir=runs/whole", project=project).ok()
    schedules.write_text(schedules.read_text().replace("float(rate * factor)", "float(rate * factor / 2)"))
    script("train.py", "train.steps=20", "run.dir=runs/half", project=project).ok()
    assert curve(project / "runs/half", "lr") == [rate / 2 for rate in curve(project / "runs/whole", "lr")]
    shutil.copy(ROOT / "template/utils/schedules.py", schedules)

    settings = copy_of(1, "one-stopped", old := tmp_path / "format-1")
    shutil.copytree(ROOT / "tests/releases", project / "tests/releases", ignore=shutil.ignore_patterns("v0_*"))
    (old / "config.yaml").write_text((old / "config.yaml").read_text().replace("template.", "deep_sea."))
    script("train.py", *settings, project=project).ok()
    assert_close(old, stored(1, "one-finished"), 1e-4)


def test_a_project_on_an_installed_library_shares_a_task_with_another(repository, run, tmp_path):
    url = f"git+file://{repository}@v1"
    command("git", "tag", "v1", cwd=repository).ok()
    project = generate(repository, tmp_path / "new", "examples=blank", f"library={url}")
    requirement = tomllib.loads((project / "pyproject.toml").read_text())["project"]["dependencies"][0]
    assert requirement == f"accelerate-template @ git+file://localhost{repository}@v1"
    assert not (project / "accelerate_template").exists()
    command("pip", "install", "--no-deps", "--no-build-isolation", "--target", tmp_path / "site", requirement).ok()
    assert not (tmp_path / "site" / "template").exists()

    other = generate(repository, tmp_path / "other", "project_name=Dry Land", "examples=blank")
    shutil.copy(other / "dry_land/tasks/digits.py", project / "deep_sea/tasks/borrowed.py")
    settings = ["train.py", "train.steps=20"]
    installed = {"PYTHONPATH": str(tmp_path / "site")}
    command(
        "python",
        *settings,
        "task._target_=deep_sea.tasks.borrowed.Digits",
        f"run.dir={run}",
        cwd=project,
        env=installed,
    ).ok()
    script(*settings, "run.dir=runs/own", project=other).ok()
    assert outcome(run) == outcome(other / "runs/own")


def test_a_library_that_is_no_git_url_is_refused(tmp_path):
    assert "must be `copy`, or a git URL" in cookiecutter(ROOT, tmp_path / "new", "library=pypi").err


@pytest.mark.parametrize("name", ["3D Vision", "class", "Torch", "json", "Data", "Accelerate Template"])
def test_a_name_that_cannot_work_is_refused_before_anything_is_written(name, tmp_path):
    result = cookiecutter(ROOT, tmp_path / "new", f"project_name={name}")
    assert result.statuses != [0] and "choose another project_name" in result.err
    assert not list((tmp_path / "new").iterdir())
