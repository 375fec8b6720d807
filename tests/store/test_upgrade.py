import json
import shutil

import pytest

from tests.launching import ROOT, TOY, assert_close, curve, script, summary, train
from tests.support.releases import RELEASE, TRAIN

from accelerate_template import load_task

FORMAT_2, FORMAT_3 = (RELEASE.with_name(name) / "runs" for name in ("v0_2", "v0_3"))


LAYOUTS = {"one": 1, "fsdp": 2}


@pytest.mark.slow
@pytest.mark.parametrize("loop", TRAIN)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_stopped_run_ends_as_it_did_under_the_release(layout, loop, run):
    shutil.copytree(RELEASE / "runs" / f"{layout}-stopped", run)
    words = [TRAIN[loop], f"--config={run / 'config.yaml'}", f"run.dir={run}"]
    script(*words, "run.time_limit=0.001", processes=LAYOUTS[layout]).ok()
    script(*words, "run.time_limit=null", processes=LAYOUTS[layout]).ok()
    assert_close(run, RELEASE / "runs" / f"{layout}-finished", 1e-4)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("stored", "layout"),
    [*((stored, layout) for stored in (FORMAT_2, FORMAT_3) for layout in LAYOUTS), (FORMAT_3, "rollouts")],
)
def test_a_stopped_run_of_a_later_format_ends_as_it_did_then(stored, layout, run):
    shutil.copytree(stored / f"{layout}-stopped", run)
    train(run, f"--config={run / 'config.yaml'}", "run.time_limit=null", processes=LAYOUTS.get(layout, 1)).ok()
    assert_close(run, stored / f"{layout}-finished", 1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("stored", [RELEASE / "runs", FORMAT_2, FORMAT_3], ids=["format 1", "format 2", "format 3"])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_finished_run_opens_and_can_be_trained_longer(layout, stored, run):
    shutil.copytree(stored / f"{layout}-finished", run)
    settings = [f"--config={run / 'config.yaml'}"]
    assert "finished" in train(run, *settings).ok().out and summary(run)["step"] == 30
    for weights, key in [("final", "val/loss"), ("best", "val/loss"), ("ema", "val_ema/loss")]:
        assert json.loads(script("eval.py", run, "--weights", weights).ok().out)[key] < curve(run, key)[0]
    train(run, *settings, "train.steps=40", "run.allow_changes=true").ok()
    assert len(curve(run)) == 8 and curve(run)[-1] < curve(run)[0]


@pytest.mark.slow
def test_a_run_folder_of_format_1_opens_and_continues(run, tmp_path):
    shutil.copytree(ROOT / "tests/releases/v0_1/runs/table", run)
    settings = [f"--config={run / 'config.yaml'}"]
    assert load_task(run, "best").classes == list(range(10))
    found = json.loads(script("eval.py", run).ok().out)
    assert found["val/loss"] == pytest.approx(summary(run)["metrics"]["val/loss"], rel=1e-5)
    train(run, *settings, "run.time_limit=null").ok()
    train(tmp_path / "unbroken", *settings, "run.time_limit=null").ok()
    assert_close(run, tmp_path / "unbroken", 1e-4)


def test_a_later_format_is_refused_and_left_alone(run):
    train(run, TOY, "run.time_limit=0.001").ok()
    (run / "task.json").write_text((run / "task.json").read_text().replace('"format": 3', '"format": 4'))
    train(run, TOY).refused("has format 4")
    assert summary(run)["step"] == 1
