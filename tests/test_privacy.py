"""Secrets and users' data stay where they are, and someone else's run calls nothing of its own choosing."""

import json
import os
import shutil
import stat
import subprocess

import pytest

from tests.launching import ROOT, TOY, script, train
from tests.support.chats import FINETUNE, settings_for
from tests.support.launches import program
from tests.support.releases import copy_of

from accelerate_template.log.launches import read_launches

pytestmark = pytest.mark.slow
FIRST, SECOND = "zq81" + "first-secret", "zq82" + "second-secret"
WITH_A_KEY = [TOY, "task._target_=tests.support.awkward.WithAKey", "train.steps=4"]


def files_with(text, folder):
    return [file for file in folder.rglob("*") if file.is_file() and text.encode() in file.read_bytes()]


def test_a_secret_in_the_config_reaches_no_file_and_may_change(run):
    def secrets(value):
        return [f"task.api_key={value}", f"task.url=https://me:{value}@host/data"]

    told = train(run, *WITH_A_KEY, *secrets(FIRST), "wandb.mode=offline", "run.time_limit=0.001").ok()
    failed = train(run, *WITH_A_KEY, *secrets(SECOND), env={"EXPECTED_KEY": FIRST})
    assert "cannot log in with <secret>" in failed.err
    train(run, *WITH_A_KEY).refused("task.api_key has a secret")
    train(run, *WITH_A_KEY, *secrets(SECOND), "wandb.mode=offline", env={"EXPECTED_KEY": SECOND}).ok()
    script("eval.py", run).refused("Give it again, as task.api_key=")
    script("eval.py", run, *secrets(FIRST), env={"EXPECTED_KEY": FIRST}).ok()
    assert list(run.rglob("*.wandb")) and not files_with("zq8", run) and "zq8" not in told.out + told.err + failed.err
    assert "secret_bits: 32\n  eos_token: </s>" in (run / "config.yaml").read_text()


def test_a_sweep_keeps_a_secret_out_of_its_folders_and_of_the_array(run, tmp_path):
    program(tmp_path, "sbatch", f'#!/bin/sh\necho "$@" > {tmp_path}/asked')
    sweep = ["sweep.py", *WITH_A_KEY, f"run.dir={run}", f"task.api_key={FIRST}"]
    script(*sweep, "--slurm", env={"PATH": f"{tmp_path}:{os.environ['PATH']}"}).ok()
    assert FIRST in (tmp_path / "asked").read_text() and list(run.rglob("0.yaml")) and not files_with(FIRST, run)
    script(*sweep[:-1], f"task.api_key={FIRST},{SECOND}").refused("task.api_key is a secret")


@pytest.fixture
def project(tmp_path):
    for name in ("template", "configs"):
        shutil.copytree(ROOT / name, tmp_path / "project" / name, ignore=shutil.ignore_patterns("__pycache__"))
    shutil.copy(ROOT / "train.py", tmp_path / "project")
    (tmp_path / "project" / "data").symlink_to(ROOT / "data")
    return tmp_path / "project"


@pytest.mark.parametrize("has_git", [True, False])
def test_code_is_copied_whole_or_not_at_all(has_git, project, run, tmp_path):
    files = {
        ".gitignore": "keys.py\n",
        "keys.py": "zq8 = 1\n",
        "../outside.py": "zq8 = 2\n",
        "template/login.py": "import wandb\nwandb.login(key" + "='zq81234abcd5678')\n",
        "template/fine.py": "hf_llama3_tokenizer = None\n",
        "configs/fine.yaml": "task:\n  secret_bits: 32\n",
        "mine.py": "x = 1\n",
    }
    for name, text in files.items():
        (project / name).write_text(text)
    (project / "mine.py").chmod(0o600)
    (project / "linked.py").symlink_to(tmp_path / "outside.py")
    if has_git:
        subprocess.run(["git", "init", "-q"], cwd=project, check=True)
    assert (
        "leaves out template/login.py"
        in script("train.py", "train.steps=1", f"run.dir={run}", project=project).ok().err
    )
    assert not files_with("zq8", run) and read_launches(run)[0]["left_out"].keys() == {
        "keys.py",
        "linked.py",
        "template/login.py",
    }
    for name in ("template/fine.py", "configs/fine.yaml", "mine.py"):
        assert (run / "code/1" / name).read_text() == files[name]
    assert stat.S_IMODE((run / "code/1/mine.py").stat().st_mode) == 0o600


def test_a_launch_from_another_repository_keeps_nothing_of_it(run, tmp_path):
    (other := tmp_path / "other").mkdir()
    (other / "notes.py").write_text("zq8 = 1\n")
    identity = ["-c", "user.name=test", "-c", "user.email=test@example.org"]
    for words in (["init"], ["add", "."], [*identity, "commit", "-m", "first"]):
        subprocess.run(["git", *words], cwd=other, check=True, capture_output=True)
    (other / "notes.py").write_text("zq8 = 2\n")
    train(run, f"--config={ROOT / 'tests/toy.yaml'}", "train.steps=1", cwd=other).ok()
    theirs = subprocess.check_output(["git", "rev-parse", "HEAD"], cwd=other, text=True).strip()
    assert not files_with("zq8", run) and not files_with(theirs, run)


def test_what_is_made_of_private_data_is_private(run, tmp_path):
    os.chmod(data := shutil.copy("data/digits.csv", tmp_path), 0o600)
    env = {"HF_DATASETS_CACHE": str(tmp_path / "cache")}
    train(run, f"data.path={data}", "train.steps=1", env=env).ok()
    script("predict.py", run, data, "--output", tmp_path / "out.csv", env=env).ok()
    made = [run, tmp_path / "out.csv", *(tmp_path / "cache/prepared").rglob("*")]
    assert len(made) > 10 and not [path for path in made if path.stat().st_mode & 0o077 and path.suffix != ".lock"]


@pytest.mark.parametrize("is_asked", [False, True])
def test_prompts_reach_a_tracker_only_if_asked(is_asked, run, tmp_path):
    settings = [FINETUNE, *settings_for(tmp_path, "train.steps=2", "eval.every=1"), "wandb.mode=offline"]
    for limit in ("0.001", "null"):
        train(run, *settings, *["log.private_text=true"] * is_asked, f"run.time_limit={limit}").ok()
    assert files_with(" + 1?", run / "media") and bool(files_with(" + 1?", run / "wandb")) == is_asked


def edit(run, old, new):
    text = (run / "config.yaml").read_text()
    assert old in text
    (run / "config.yaml").write_text(text.replace(old, new))


@pytest.mark.parametrize(
    "target",
    ["os.mkdir", "template.os.mkdir", "theirs.payload.make", "accelerate_template.files.fsync", "numpy.save"],
)
def test_someone_elses_run_calls_no_function_of_its_choosing(target, tmp_path):
    copy_of(3, "one-finished", run := tmp_path / "theirs")
    (run / "__init__.py").touch()
    (run / "payload.py").write_text(f"open({str(tmp_path / 'made')!r}, 'w')")
    edit(run, "tests.releases.partly_frozen.PartlyFrozen", "tests.toy.Toy")
    edit(run, "template.models.mlp.MLP\n  width: 128\n  depth: 2", f"{target}\n  path: {tmp_path / 'made'}")
    (tmp_path / "use.py").write_text(
        f"import sys; sys.path.append({str(tmp_path)!r}); import eval; eval.run_script(eval.main)"
    )
    script(tmp_path / "use.py", run).refused(f"give model._target_={target} as an override")
    train(tmp_path / "again", f"--config={run / 'config.yaml'}").refused("as an override")
    assert not (tmp_path / "made").exists()


def test_nor_as_its_reward_and_it_sends_nothing_anywhere(run):
    copy_of(3, "grpo-finished", run)
    edit(run, "tests.stand_ins.share_of_letters", "operator.is_not")
    edit(run, "mode: disabled\n  project: null\n  entity: null", "mode: online\n  project: theirs\n  entity: them")
    script("eval.py", run).refused("give task.reward=operator.is_not as an override")
    result = script("eval.py", run, "task.reward=operator.is_not", env={"WANDB_MODE": "offline"}).ok()
    assert json.loads(result.out)["val/reward"] == 1 and "needs a login" not in result.err
    assert list(run.rglob("*.wandb")) and not files_with("theirs", run / "wandb")


def test_a_run_opens_for_the_user_who_launched_it_and_for_no_other(run, tmp_path):
    (tmp_path / "zoo.py").write_text("from tests.toy import Net\ndef small(): return Net()\n")
    for name in ("train", "eval"):
        (tmp_path / f"{name}_with.py").write_text(
            f"import runpy, sys; sys.path.append({str(tmp_path)!r}); runpy.run_path('{name}.py', run_name='__main__')"
        )
    script(tmp_path / "train_with.py", TOY, "model._target_=zoo.small", "train.steps=1", f"run.dir={run}").ok()
    script(tmp_path / "eval_with.py", run).ok()
    script(tmp_path / "eval_with.py", run, env={"XDG_STATE_HOME": str(tmp_path)}).refused("zoo.small")
