import json

import pytest
import torch
from safetensors.torch import load_file

from tests.launching import TOY, curve, script, start, summary, train
from tests.support import idioms
from tests.support.launches import here

from accelerate_template import UserError, export_run


@pytest.mark.slow
def test_eval_repeats_the_runs_numbers_for_each_kind_of_weights_on_any_layout(run):
    train(run, TOY, "checkpoint.best_mode=max").ok()
    for weights, key, index, processes in [("final", "val", -1, 3), ("ema", "val_ema", -1, 1), ("best", "val", 0, 1)]:
        found = script("eval.py", run, "--weights", weights, processes=processes).ok().json()
        assert found[f"{key}/loss"] == pytest.approx(curve(run, f"{key}/loss")[index], rel=1e-6)
        assert found["val_count"] == summary(run)["val_count"]


def test_eval_of_a_stopped_run_uses_its_checkpoint_and_says_so(run):
    train(run, TOY, "run.time_limit=0.001", "eval.every=1").ok()
    result = script("eval.py", run, "--weights=ema").ok()
    assert json.loads(result.out)["val_ema/loss"] == curve(run, "val_ema/loss")[0] and "step-1" in result.err
    script("eval.py", run.parent).refused("not a run folder")


@pytest.mark.slow
def test_export_writes_any_weights_in_any_dtype_and_overwrites_nothing(run, tmp_path):
    train(run, TOY).ok()
    script("export.py", run, "--weights=ema", "--dtype=bf16", "--output", output := tmp_path / "out").ok()
    expected = {key: each.bfloat16() for key, each in load_file(run / "ema.safetensors").items()}
    torch.testing.assert_close(load_file(output / "model.safetensors"), expected, rtol=0, atol=0)
    script("export.py", run, "--output", output).refused("exists")
    script("export.py", run, "--dtype=int4", "--output", tmp_path / "other").refused("--dtype")

    train(stopped := tmp_path / "stopped", TOY, "run.time_limit=0.001").ok()
    assert "step-1" in script("export.py", stopped, "--output", tmp_path / "early").ok().err
    assert load_file(tmp_path / "early" / "model.safetensors").keys() == expected.keys()
    assert sorted(path.name for path in tmp_path.iterdir()) == ["early", "out", "run", "stopped"]


def test_statistics_that_overflow_fp16_are_refused(run, tmp_path):
    here(run, idioms.FarFromZero)
    with pytest.raises(UserError, match="running_var holds .* too large"):
        export_run(run, tmp_path / "half", dtype="fp16")
    export_run(run, tmp_path / "half", dtype="bf16")


@pytest.mark.slow
def test_a_live_run_that_removes_its_checkpoints_can_be_exported(run, tmp_path):
    settings = ["train.steps=999999", "checkpoint.every=1", "checkpoint.keep=1", "checkpoint.best_metric=null"]
    start(run, TOY, *settings).reach(run, 5)
    for number in range(30):
        export_run(run, tmp_path / str(number))
    first, last = (load_file(tmp_path / name / "model.safetensors")["first.bias"] for name in ("0", "29"))
    assert not torch.equal(first, last)
