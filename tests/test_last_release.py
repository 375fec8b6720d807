"""The last release's scripts and tasks run on today's library."""

import json

import pytest

from tests import stand_ins
from tests.launching import assert_close, curve, script, summary
from tests.support.releases import copy_of, something_to_predict, stored

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("kind", ["table", "pictures", "text", "stream", "lora", "dpo", "grpo", "ppo"])
def test_they_end_a_run_as_they_did(kind, released_project, run):
    script("train.py", *copy_of(3, f"{kind}-stopped", run), project=released_project).ok()
    assert_close(run, stored(3, f"{kind}-finished"), 1e-4)


@pytest.mark.parametrize("config", ["default", "image", "byol", "flow", "lm", "finetune", "dpo", "grpo", "sac"])
def test_they_begin_a_run_and_use_it(config, released_project, run, tmp_path):
    def released(*words):
        return script(*words, project=released_project).ok()

    settings = [f"--config=configs/{config}.yaml", *getattr(stand_ins, config, stand_ins.default)(tmp_path)]
    released("train.py", *settings, "train.steps=2", f"run.dir={run}")
    assert summary(run)["status"] == "finished"
    if config in ("default", "image", "lm", "finetune"):
        assert json.loads(released("eval.py", run).out)["val/loss"] == pytest.approx(curve(run, "val/loss")[-1])
        released("predict.py", run, something_to_predict(config, tmp_path), "--output", tmp_path / "out.csv")
        assert "prediction" in (tmp_path / "out.csv").read_text()


def test_its_other_scripts_run(released_project, run, tmp_path):
    def released(*words):
        return script(*words, project=released_project).ok().out

    released("sweep.py", f"run.dir={run}", "task._target_=template.tasks.digits.Digits", "train.steps=5")
    assert "val/accuracy" in released("report.py", run)
    released("export.py", run / "run", "--output", tmp_path / "out")
    assert (tmp_path / "out/model.safetensors").read_bytes() == (run / "run/model.safetensors").read_bytes()
    assert json.loads(released("plan.py"))["params"] == 65 * 128 + 129 * 128 + 129 * 10
