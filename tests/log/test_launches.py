import csv
import json
import shutil
import subprocess
import sys

import pytest

from tests.launching import ROOT, command, outcome, script, train

from accelerate_template.log.launches import read_launches


def test_a_run_records_its_code_and_no_secret(run, tmp_path):
    project = tmp_path / "project"
    project.mkdir()
    (project / "notes.py").write_text("rate = 1\n")
    identity = ["-c", "user.name=test", "-c", "user.email=test@example.org"]
    for words in (["init"], ["add", "."], [*identity, "commit", "-m", "first"]):
        subprocess.run(["git", *words], cwd=project, check=True, capture_output=True)
    (project / "notes.py").write_text("rate = 2\napi_" + "key = 'hunter22'\nlogin('from-the-environment')\n")
    (project / "new_task.py").write_text("fresh = True\n")
    settings = [f"--config={ROOT / 'tests/toy.yaml'}", "train.steps=1"]
    train(run, *settings, cwd=project, env=dict.fromkeys(["MY_TOKEN"], "from-the-environment")).ok()
    launch = json.loads((run / "launches.jsonl").read_text())
    patch = (run / launch["uncommitted"]).read_text()
    assert "+rate = 2" in patch and "+fresh = True" in patch and "hunter22" not in patch and "from-the" not in patch
    assert launch["commit"] == subprocess.check_output(["git", "rev-parse", "HEAD"], cwd=project, text=True).strip()
    assert "train.steps=1" in launch["command"] and launch["packages"]["torch"] and launch["python"] in sys.version


def in_a_project_without_git(tmp_path):
    project = tmp_path / "project"
    for name in ("template", "configs"):
        shutil.copytree(ROOT / name, project / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("train.py", "report.py", "eval.py"):
        shutil.copy(ROOT / name, project)
    for name in ("data", "accelerate_template"):
        (project / name).symlink_to(ROOT / name)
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
    resumed = python("train.py", *settings, "seed=1", "run.dir=runs/second")
    assert "code has changed since the run's last launch, in template/tasks/digits.py" in resumed.out
    assert len({row["code"] for row in ranked()}) == 2 and len(ranked("--over", "code")) == 1
    replayed = script("train.py", *settings, "run.dir=runs/first", "run.replay=10", project=project)
    replayed.refused("differs from the log", "changed since the run, in template/tasks/digits.py", status=1)
    assert "Has the code changed" in python("eval.py", "runs/first").err

    again = ["runs/first/code/1/train.py", "--config", "runs/first/config.yaml", f"run.dir={tmp_path / 'again'}"]
    command("python", "-B", *again, cwd=project, env={"PYTHONPATH": "."}).ok()
    assert outcome(tmp_path / "again") == outcome(project / "runs/first")


@pytest.mark.slow
def test_a_file_that_is_not_kept_exactly_is_named(run, tmp_path):
    project = in_a_project_without_git(tmp_path)
    (project / "template/login.py").write_text("pass" + "word = 'hunter22'\n")
    told = script("train.py", "train.steps=1", f"run.dir={run}", project=project).ok().err
    assert "copy of template/login.py is not exact" in told and read_launches(run)[0]["redacted"] == [
        "template/login.py"
    ]
    assert not any(b"hunter22" in file.read_bytes() for file in run.rglob("*") if file.is_file())
