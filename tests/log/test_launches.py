import csv
import json
import shutil
import sys

import pytest

from tests.launching import ROOT, TOY, command, outcome, script, train

from accelerate_template.log.launches import read_launches


def test_a_launch_records_its_command_and_its_packages(run):
    train(run, TOY, "train.steps=1").ok()
    launch = json.loads((run / "launches.jsonl").read_text())
    assert "train.steps=1" in launch["command"] and launch["packages"]["torch"] and launch["python"] in sys.version


def in_a_project_without_git(tmp_path):
    project = tmp_path / "project"
    for name in ("template", "configs", "accelerate_template"):
        shutil.copytree(ROOT / name, project / name)
    for name in ("train.py", "report.py", "eval.py"):
        shutil.copy(ROOT / name, project)
    (project / "data").symlink_to(ROOT / "data")
    return project


@pytest.mark.slow
def test_runs_of_other_code_stay_apart_and_each_is_reproduced_from_its_folder(tmp_path):
    project = in_a_project_without_git(tmp_path)
    task_file = project / "template/tasks/digits.py"
    task_file.write_text(task_file.read_text() + 'eos_token = "<eos>"\nflag = "HF_HUB_DISABLE_TELEMETRY"\n')
    settings = ["task._target_=template.tasks.digits.Digits", "train.steps=20"]

    def python(*arguments):
        return script(*arguments, project=project).ok()

    def ranked(*flags):
        script("report.py", project / "runs", "--csv", table := tmp_path / "table.csv", *flags).ok()
        return list(csv.DictReader(table.read_text("utf-8").splitlines()))

    assert python("train.py", *settings, "run.dir=runs/first").err == ""
    assert (project / "runs/first/code/1/template/tasks/digits.py").read_bytes() == task_file.read_bytes()
    (project / "template/tasks/unrelated.py").write_text("x = 1\n")
    python("train.py", *settings, "seed=1", "run.dir=runs/second", "run.time_limit=0.001")
    assert len({read_launches(project / "runs" / name)[0]["code"] for name in ("first", "second")}) == 1

    task_file.write_text(task_file.read_text().replace("/ 8 - 1", "/ 4"))
    resumed = python("train.py", *settings, "seed=1", "run.dir=runs/second", "run.allow_changes=true")
    assert "code has changed since the run's last launch, in template/tasks/digits.py" in resumed.out
    last = next(line for line in python("train.py", *settings, "run.dir=runs/first").out.splitlines() if "val/" in line)
    assert "of earlier code: template/tasks/digits.py changed since" in last
    assert sorted(row["code"].count("+") for row in ranked()) == [0, 1]  # the second was trained by both
    assert len({row["code"] for row in ranked()}) == 2 and len(ranked("--over", "code")) == 1
    replayed = script("train.py", *settings, "run.dir=runs/first", "run.replay=10", project=project)
    replayed.refused("differs from the log", "changed since the run, in template/tasks/digits.py", status=1)
    assert "Has the code changed" in python("eval.py", "runs/first").err

    again = ["runs/first/code/1/train.py", "--config", "runs/first/config.yaml", f"run.dir={tmp_path / 'again'}"]
    command("python", "-B", *again, cwd=project, env={"PYTHONPATH": "."}).ok()
    assert outcome(tmp_path / "again") == outcome(project / "runs/first")


@pytest.mark.slow
def test_an_edit_of_the_projects_library_counts_as_its_code(tmp_path):
    project = in_a_project_without_git(tmp_path)
    for seed in (0, 1):
        script("train.py", "train.steps=1", f"seed={seed}", f"run.dir=runs/{seed}", project=project).ok()
        with (project / "accelerate_template/step/gradients.py").open("a") as file:
            file.write("# mine\n")
    assert "Runs of different code are kept apart" in script("report.py", project / "runs").ok().out
