"""What each release stored opens, and ends as it did then."""

import json
import shutil

import peft
import pytest
import torch

from tests.launching import TOY, assert_close, curve, script, summary, train
from tests.support.releases import copy_of, stored

from accelerate_template import evaluate_run, export_run, load_task
from accelerate_template.store.records import read_run
from accelerate_template.store.upgrade import FORMAT

EXAMPLES = ["table", "pictures", "text", "stream", "lora", "dpo", "grpo", "ppo"]
TOYS = [(release, kind) for release in (1, 2, 3, 4) for kind in ("one", "fsdp")]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("release", "kind"), [*TOYS, *((3, kind) for kind in ["rollouts", *EXAMPLES]), (4, "table"), (4, "stream")]
)
def test_a_stopped_run_ends_as_it_did_under_its_release(release, kind, run):
    settings, processes = copy_of(release, f"{kind}-stopped", run), 2 if kind == "fsdp" else 1
    train(run, *settings, "run.time_limit=0.001", processes=processes).ok()  # and so once from today's format
    assert train(run, *settings, processes=processes).ok().err == ""
    assert_close(run, stored(release, f"{kind}-finished"), 1e-4)


def test_a_run_that_an_old_script_wrote_in_format_3_ends_as_it_did_under_that_script(run):
    train(run, *copy_of(3, "script-stopped", run)).ok()
    assert_close(run, stored(1, "one-finished"), 1e-4)


@pytest.mark.slow
@pytest.mark.parametrize(("release", "kind"), TOYS)
def test_a_finished_run_opens_and_can_be_trained_longer(release, kind, run):
    settings = copy_of(release, f"{kind}-finished", run)
    assert "finished" in train(run, *settings).ok().out and summary(run)["step"] == 30
    for weights, key in [("final", "val/loss"), ("best", "val/loss"), ("ema", "val_ema/loss")]:
        assert evaluate_run(run, weights)[key] < curve(run, key)[0]
    train(run, *settings, "train.steps=40", "run.allow_changes=true").ok()
    assert len(curve(run)) == 8 and curve(run)[-1] < curve(run)[0]


@pytest.mark.slow
@pytest.mark.parametrize("kind", EXAMPLES)
def test_a_finished_example_scores_what_it_did(kind, run):
    copy_of(3, f"{kind}-finished", run)
    scores, then = json.loads(script("eval.py", run).ok().out), summary(run)["metrics"]
    keys = [key for key in then if key.startswith("val/")]
    assert keys and [scores[key] for key in keys] == pytest.approx([then[key] for key in keys], rel=1e-4)


@pytest.mark.slow
def test_a_stored_adapter_is_the_one_that_its_run_exports_today(tmp_path):
    export_run(stored(3, "lora-finished"), tmp_path / "today")
    then, today = (
        peft.AutoPeftModelForCausalLM.from_pretrained(folder / "pretrained")(torch.arange(9)[None]).logits
        for folder in (stored(3, "lora-finished"), tmp_path / "today")
    )
    torch.testing.assert_close(today, then)


@pytest.mark.slow
def test_a_run_folder_of_format_1_opens_and_continues(run, tmp_path):
    settings = copy_of(1, "table", run)
    assert load_task(run, "best").classes == list(range(10))
    found = json.loads(script("eval.py", run).ok().out)
    assert found["val/loss"] == pytest.approx(summary(run)["metrics"]["val/loss"], rel=1e-5)
    train(run, *settings).ok()
    # Without a checkpoint, a replay trains from the start, as an unbroken run would.
    shutil.rmtree(run / "checkpoints"), shutil.rmtree(run / "best")
    replayed = train(run, *settings, f"run.replay={summary(run)['step']}").ok().out.splitlines()[-1]
    assert json.loads(replayed)["grad_norm"] == pytest.approx(curve(run, "grad_norm")[-1], rel=1e-4)


def test_a_stored_config_may_name_a_class_that_has_moved(run):
    copy_of(2, "one-stopped", run)
    config = (run / "config.yaml").read_text()
    (run / "config.yaml").write_text(config.replace("torch.optim.AdamW", "template.training.muon.Muon"))
    assert read_run(run)[0].optim["_target_"] == "template.muon.Muon"


def test_a_later_format_is_refused_and_left_alone(run):
    train(run, TOY, "run.time_limit=0.001").ok()
    (run / "task.json").write_text((run / "task.json").read_text().replace(f'"format": {FORMAT}', '"format": 99'))
    train(run, TOY).refused("has format 99")
    assert summary(run)["step"] == 1
