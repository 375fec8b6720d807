"""A project or a fork of the last release takes this one, and its own task and its stopped run go on."""

import json
import shutil

import pytest

from tests.launching import ROOT, command, outcome, script
from tests.support.projects import GIT, commit
from tests.support.releases import LAST_RELEASE

from accelerate_template.log.launches import read_launches

pytestmark = pytest.mark.slow
OWN_TASK = """
import torch

from accelerate_template import Arrays, Mean, Section, Task


class Mine(Task):
    class Config(Section):
        noise: float = 0.1

    def build_model(self):
        return super().build_model(in_features=3, out_features=1)

    def dataset(self, split):
        return Arrays(x=torch.randn(99, 3, generator=torch.Generator().manual_seed(len(split))))

    def forward(self, batch):
        x = batch["x"] + self.training * self.settings.noise * torch.randn_like(batch["x"])
        return {"loss": Mean.of((self.model(x)[:, 0] - x.prod(1)).square())}
"""
OWN_TEST = """
from .launching import summary, train


def test_mine(run):
    train(run, "train.steps=2").ok()
    assert summary(run)["step"] == 2
"""


def stop_a_run(project, package):
    """Returns the arguments that go on."""
    (project / package / "tasks" / "mine.py").write_text(OWN_TASK)
    (project / "tests" / "test_mine.py").write_text(OWN_TEST)
    words = ["train.py", f"task._target_={package}.tasks.mine.Mine", "data.path=null", "train.steps=20"]
    script(*words, "run.dir=runs/stopped", "run.time_limit=0.001", project=project).ok()
    assert read_launches(project / "runs" / "stopped")[0]["library"] == "0.3.0"
    shutil.copytree(project / "runs" / "stopped", project / "runs" / "finished-then")
    script(*words, "run.dir=runs/finished-then", project=project).ok()
    commit(project)
    return [*words, "run.dir=runs/stopped"]


def assert_goes_on(project, words):
    assert "warning" not in script(*words, project=project).ok().err
    assert outcome(project / "runs" / "stopped")[0] == outcome(project / "runs" / "finished-then")[0]


def test_cruft_update_keeps_a_task_a_test_and_a_run(history, tmp_path):
    answers = json.dumps({"project_name": "Deep Sea", "examples": "blank"})
    creating = ["cruft", "create", history, "--checkout", LAST_RELEASE, "--no-input", "--extra-context", answers]
    command(*creating, cwd=tmp_path).ok()
    go_on = stop_a_run(project := tmp_path / "deep-sea", "deep_sea")

    latest = command("git", "rev-parse", "HEAD", cwd=history).ok().out.strip()
    command("cruft", "update", "-y", "--checkout", latest, cwd=project).ok()
    library = {file.relative_to(project) for file in (project / "accelerate_template").rglob("*.py")}
    assert all((project / file).read_bytes() == (ROOT / file).read_bytes() for file in library) and len(library) > 50
    assert not list(project.rglob("*.rej"))
    assert_goes_on(project, go_on)
    command("pytest", "tests/test_mine.py", cwd=project).ok()


def test_a_fork_that_deleted_the_generator_merges_by_the_changelogs_steps(history, tmp_path):
    command("git", "clone", "--origin=upstream", history, fork := tmp_path / "fork").ok()
    command("git", "checkout", "-B", "mine", LAST_RELEASE, cwd=fork).ok()
    deleted = "cookiecutter.json local_extensions.py hooks accelerate_template_generator {{cookiecutter.project_slug}}"
    deleted += " .ci benchmarks tests/generator tests/test_docs.py tests/test_benchmarks.py"
    command("git", "rm", "-r", *deleted.split(), cwd=fork).ok()
    (fork / "pyproject.toml").write_text((fork / "pyproject.toml").read_text().partition("[project.scripts]")[0])
    go_on = stop_a_run(fork, "template")

    steps = (ROOT / "CHANGELOG.md").read_text("utf-8").split("```sh\n")[1].partition("```")[0]
    steps = steps.replace("upstream/main", "upstream/HEAD").replace("git ", f"{' '.join(GIT)} ")
    command("bash", "-c", steps, cwd=fork).ok()
    assert command("git", "status", "--porcelain", cwd=fork).out == ""
    assert command("git", "grep", "-l", "^<<<<<<< ", cwd=fork).out == ""
    command("hatchling", "build", "-t", "wheel", "-d", tmp_path, cwd=fork).ok()
    assert_goes_on(fork, go_on)
