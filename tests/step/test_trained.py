import json
import shutil

import pytest
from safetensors.torch import load_file

from tests.launching import TOY, assert_close, curve, outcome, script, summary, train
from tests.support import idioms
from tests.support.idioms import STEPS
from tests.support.launches import here
from tests.toy import Net

from accelerate_template import UserError, evaluate_run, load_task, save_model
from accelerate_template.tools.sweep import plan_sweep


@pytest.mark.slow
def test_a_new_run_can_start_from_anothers_weights(run, tmp_path):
    train(tmp_path / "first", TOY).ok()
    train(run, TOY, f"train.init_from={tmp_path / 'first'}", "optim.lr=0", "train.steps=1").ok()
    assert outcome(run)[0]["model.safetensors"] == outcome(tmp_path / "first")[0]["model.safetensors"]


@pytest.mark.slow
@pytest.mark.parametrize("damage", ["zeros", "gone"])
def test_damaged_final_weights_are_noticed_and_restored(damage, run):
    train(run, TOY).ok()
    before, file = outcome(run), run / "model.safetensors"
    file.write_bytes(file.read_bytes()[:-400] + bytes(400)) if damage == "zeros" else file.unlink()
    result = script("eval.py", run).ok()
    assert json.loads(result.out)["val/loss"] == curve(run, "val/loss")[-1] and "missing or damaged" in result.err
    assert "written again" in train(run, TOY).ok().err and outcome(run) == before


@pytest.mark.slow
def test_a_frozen_teacher_is_in_no_file_and_is_noticed_when_it_changes(run, tmp_path):
    save_model(Net(width=200), teacher := tmp_path / "teacher.safetensors")
    settings = [TOY, "task._target_=tests.toy.Distilled", f"task.teacher={teacher}"]
    train(run, *settings).ok()
    for limit in ("0.001", "null"):
        train(tmp_path / "fsdp", *settings, "distributed.fsdp=true", f"run.time_limit={limit}", processes=2).ok()
    assert_close(run, tmp_path / "fsdp")
    Net().load_state_dict(load_file(run / "ema.safetensors"))
    assert summary(run)["params"] == sum(each.numel() for each in Net().parameters())
    assert max(file.stat().st_size for file in run.rglob("*.safetensors")) < teacher.stat().st_size / 5
    script("eval.py", tmp_path / "fsdp", "distributed.fsdp=false").ok()

    train(tmp_path / "moving", *settings, "task.flaw=moving").refused("freeze_pretrained has changed")
    train(stopped := tmp_path / "stopped", *settings, "run.time_limit=0.001").ok()
    save_model(Net(width=200), teacher)
    train(stopped, *settings).refused("frozen pretrained weights have changed")


def test_the_tasks_extra_state_stays_out_of_the_final_weights(run):
    here(run, idioms.ExtraState)
    assert {key.split("/")[0] for key in load_file(run / "model.safetensors")} == {
        "0.weight",
        "0.bias",
        "0._extra_state",
    }


def test_best_ema_is_the_best_checkpoints_average(run, capsys):
    best = here(run, idioms.Base, "checkpoint.best_metric=val_ema/loss", "checkpoint.best_mode=max")["best"]
    assert best["step"] < STEPS and evaluate_run(run, "best-ema")["val_ema/loss"] == best["value"]
    assert "val/loss" in evaluate_run(run, "best") and "best-ema" in capsys.readouterr().err


def test_the_ema_of_a_spectral_norm_keeps_unit_vectors(run):
    found = here(run, idioms.Spectral, "train.steps=100", "ema.decay=0.99", "eval.every=100", "checkpoint.every=100")
    vectors = [each for key, each in load_file(run / "ema.safetensors").items() if key.endswith(("_u", "_v"))]
    assert [each.norm().item() for each in vectors] == pytest.approx([1] * 16) and found["status"] == "finished"


def test_any_checkpoint_can_be_scored_but_is_no_run_dir(run):
    here(run, idioms.Base, "checkpoint.keep_every=3")
    checkpoint = run / "checkpoints" / "step-6"
    assert evaluate_run(checkpoint)["val/loss"] == curve(run, "val/loss")[1]
    assert evaluate_run(checkpoint, "ema")["val_ema/loss"] == curve(run, "val_ema/loss")[1]
    assert not (run / "evaluations.jsonl").exists()  # which the report takes for the run's own scores
    with pytest.raises(UserError, match="is a checkpoint.*run.branch_from"):
        here(checkpoint, idioms.Base)
    with pytest.raises(UserError, match="is a run"):
        plan_sweep([str(run / "config.yaml")], ["seed=0,1"])


def test_extra_state_that_went_with_the_checkpoints_is_missed_aloud(run, capsys):
    here(run, idioms.ExtraState)
    shutil.rmtree(run / "checkpoints")
    assert load_task(run) and "extra state" in capsys.readouterr().err
