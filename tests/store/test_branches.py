import pytest
import torch

from tests.launching import TOY, curve, outcome, summary, train
from tests.support import idioms
from tests.support.launches import here

from accelerate_template import UserError, evaluate_run, load_config, load_task


@pytest.mark.slow
@pytest.mark.parametrize("processes", [1, 2])
def test_a_branch_with_unchanged_settings_ends_with_its_parents_bits(processes, run, tmp_path):
    settings, parent = [TOY, "model.dropout=0.2", "task.augment=true", "checkpoint.keep_every=20"], tmp_path / "parent"
    train(parent, *settings, processes=processes).ok()
    before = {path: path.stat().st_mtime_ns for path in parent.rglob("*")}
    branch = f"run.branch_from={parent / 'checkpoints' / 'step-20'}"
    for limit in ("0.001", "null"):
        train(run, *settings, branch, f"run.time_limit={limit}", processes=processes).ok()
    assert outcome(run) == outcome(parent) and summary(run)["best"] == summary(parent)["best"]
    assert summary(run)["branched_from"] == str(parent / "checkpoints" / "step-20")
    train(parent, *settings, branch).refused("choose a new run.dir")
    assert before == {path: path.stat().st_mtime_ns for path in parent.rglob("*")}


@pytest.mark.slow
def test_a_cooldown_from_a_constant_run_is_the_run_that_planned_it(run, tmp_path):
    here(tmp_path / "long", idioms.Base, "schedule.kind=constant", "schedule.warmup=2", "checkpoint.keep_every=6")
    cooldown = ["schedule.kind=wsd", "schedule.warmup=2", "train.steps=12", "schedule.decay=0.5"]
    checkpoint = tmp_path / "long" / "checkpoints" / "step-6"
    found = here(run, idioms.Base, *cooldown, f"run.branch_from={checkpoint}")
    here(tmp_path / "planned", idioms.Base, *cooldown)
    assert outcome(run) == outcome(tmp_path / "planned")
    assert evaluate_run(run, "best")["val/loss"] == found["best"]["value"]
    with pytest.raises(UserError, match="no steps left"):
        here(tmp_path / "short", idioms.Base, "train.steps=6", f"run.branch_from={checkpoint}")


@pytest.mark.slow
def test_a_branch_takes_a_new_rate_and_init_from_takes_only_the_weights(run, tmp_path):
    here(parent := tmp_path / "parent", idioms.Unfreezing, "checkpoint.keep_every=6")
    here(tmp_path / "six", idioms.Unfreezing, f"run.branch_from={parent}/checkpoints/step-6", "optim.lr=0")
    found = here(run, idioms.Unfreezing, f"train.init_from={parent}/checkpoints/step-6", "optim.lr=0", "train.steps=1")
    torch.testing.assert_close(load_task(run).state_dict(), load_task(tmp_path / "six").state_dict())
    assert found["step"] == 1 and found["metrics"]["val/loss"] == curve(parent, "val/loss")[1]
    assert load_config([run / "config.yaml"]).run.branch_from is None


@pytest.mark.slow
def test_a_branch_lists_what_differs_from_its_parent(run, tmp_path, capsys):
    here(run, idioms.Base, "optim.lr=0.0005", "checkpoint.keep_every=6")
    here(tmp_path / "branch", idioms.Base, f"run.branch_from={run}/checkpoints/step-6")
    assert "differs from its parent:\n  optim.lr: was 0.0005, is now 0.05" in capsys.readouterr().out
