import numpy as np
import pytest

from tests.launching import TOY, curve, train
from tests.support import idioms
from tests.support.launches import here, task


@pytest.mark.slow
def test_data_from_elsewhere_that_changes_is_noticed(run):
    for env, words in [({}, ""), ({}, ""), ({"SCALE": "2"}, "other examples"), ({"ROWS": "49"}, "50 examples, now 49")]:
        told = train(run, TOY, task("FromElsewhere"), "run.time_limit=0.001", env=env).ok().err
        assert words in told and bool(told) == bool(words)


@pytest.mark.parametrize(
    ("idiom", "told"),
    [
        (idioms.Resting, "model trains in eval mode, so its dropout is off"),
        (idioms.Half, "small updates vanish in weights that are bf16"),
        (idioms.OwnGenerator, "the train dataset has its own generator"),
        (idioms.LateScheduler, "checkpoints will not bring back self.scheduler"),
        (idioms.SecondOptimizer, "checkpoints will not bring back self.second"),
        (idioms.Appending, "forward adds to self.errors_seen"),
        (idioms.Centring, "evaluation changes the buffer centre"),
    ],
)
def test_a_surprise_is_told(idiom, told, run, capsys):
    assert np.isfinite(here(run, idiom)["metrics"]["val_ema/loss"])
    assert "".join(capsys.readouterr()).count(told) == 1


def test_a_rate_that_the_tasks_own_optimizers_ignore_is_named(tmp_path, capsys):
    here(tmp_path / "own", idioms.WithOwnRate, "optim.lr=10")
    assert capsys.readouterr().err.count("optim.lr has no effect") == 1
    here(tmp_path / "read", idioms.Base, "optim.lr=0.1")
    assert capsys.readouterr().err == ""


def test_autoclip_that_stalls_on_rare_losses_is_named(run, capsys):
    quiet = ["log.every=100", "eval.every=999", "checkpoint.every=999"]
    here(run, idioms.RarelyWrong, "clip.mode=auto", "train.steps=400", *quiet)
    assert capsys.readouterr().err.count("Raise clip.percentile") == 1 and min(curve(run, "clip_share")[1:]) > 0.9
