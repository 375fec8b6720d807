"""A project or a fork of an earlier release takes this one, and its own task and its stopped run go on."""

import json
import shutil

import pytest

from tests.launching import ROOT, command, outcome, summary
from tests.support.projects import GIT, commit

pytestmark = pytest.mark.slow
RELEASES = {"0.1": "b49d8baceadf36ba33ddf5a1e529083df720be07", "0.2": "f779c24a65e17d03bffc55a08b9b90ea7248bdfb"}
OWN_TASK = """
import torch

from PACKAGE.data.arrays import Arrays
from PACKAGE.utils import soft_update

from ..config import Section
from ..task import Mean, Task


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


@pytest.fixture
def history(repository, tmp_path):
    """This repository's past, with the files of this checkout as its last commit."""
    if command("git", "cat-file", "-e", RELEASES["0.1"]).statuses != [0]:
        pytest.skip("needs the repository's history")
    command("git", "clone", "--no-checkout", ROOT, folder := tmp_path / "history").ok()
    command("bash", "-c", f"git archive HEAD | tar -x -C {folder}", cwd=repository).ok()
    commit(folder)
    return folder


def stop_a_run(project, package, *launcher):
    (project / package / "tasks" / "mine.py").write_text(OWN_TASK.replace("PACKAGE", package))
    (project / "tests" / "test_mine.py").write_text(OWN_TEST)
    words = [*launcher, "train.py", f"task._target_={package}.tasks.mine.Mine", "data.path=null", "train.steps=20"]
    command(*words, "run.dir=runs/stopped", "run.time_limit=0.001", cwd=project).ok()
    shutil.copytree(project / "runs" / "stopped", project / "runs" / "finished-then")
    command(*words, "run.dir=runs/finished-then", cwd=project).ok()
    commit(project)
    return [*words, "run.dir=runs/stopped"]


@pytest.mark.parametrize(
    ("release", "launcher"),
    [("0.1", "python"), ("0.2", "accelerate launch --config_file accelerate_configs/fsdp.yaml --num_processes 2")],
)
def test_cruft_update_keeps_a_task_a_test_and_a_run_and_names_an_edited_file(release, launcher, history, tmp_path):
    answers = json.dumps({"project_name": "Deep Sea", "examples": "blank" if release == "0.2" else "none"})
    creating = ["cruft", "create", history, "--checkout", RELEASES[release], "--no-input", "--extra-context", answers]
    command(*creating, cwd=tmp_path).ok()
    project, edited = tmp_path / "deep-sea", "run/launch.py" if release == "0.2" else "run/folder.py"
    with (project / "deep_sea" / edited).open("a") as file:
        file.write("# mine\n")
    go_on = stop_a_run(project, "deep_sea", *launcher.split())

    latest = command("git", "rev-parse", "HEAD", cwd=history).ok().out.strip()
    command("cruft", "update", "-y", "--checkout", latest, cwd=project).ok()
    assert (project / "accelerate_template" / "run.py").exists() and not (project / "deep_sea" / "task.py").exists()
    assert not list(project.rglob("*.rej"))
    assert command(*go_on, cwd=project).ok().err.count(f"deep_sea/{edited} has your edits") == 1
    now, then = (project / "runs" / name for name in ("stopped", "finished-then"))
    if release == "0.2":
        assert outcome(now)[0] == outcome(then)[0]
    assert summary(now)["metrics"]["val/loss"] == pytest.approx(summary(then)["metrics"]["val/loss"], rel=1e-4)
    command("pytest", "tests/test_mine.py", cwd=project).ok()


def test_a_fork_that_deleted_the_generator_merges_by_the_changelogs_steps(history, tmp_path):
    command("git", "clone", "--origin=upstream", history, fork := tmp_path / "fork").ok()
    command("git", "checkout", "-B", "mine", RELEASES["0.2"], cwd=fork).ok()
    deleted = (
        "cookiecutter.json local_extensions.py hooks accelerate_template {{cookiecutter.project_slug}} tests/system"
    )
    command("git", "rm", "-r", *deleted.split(), "benchmarks", ".ci", cwd=fork).ok()
    command(
        "sed", "-i", "/generator: begin/,/generator: end/d", "pyproject.toml", "constraints.txt", "Makefile", cwd=fork
    ).ok()
    go_on = stop_a_run(fork, "template", "python")

    steps = (ROOT / "CHANGELOG.md").read_text("utf-8").split("```sh\n")[1].partition("```")[0]
    steps = steps.replace("upstream/main", "upstream/HEAD").replace("git ", f"{' '.join(GIT)} ")
    command("bash", "-c", steps, cwd=fork).ok()
    assert command("git", "status", "--porcelain", cwd=fork).out == ""
    command("hatchling", "build", "-t", "wheel", "-d", tmp_path, cwd=fork).ok()
    command("pytest", "-k", "test_mine", cwd=fork).ok()
    assert "warning" not in command(*go_on, cwd=fork).ok().err
    assert outcome(fork / "runs" / "stopped")[0] == outcome(fork / "runs" / "finished-then")[0]
