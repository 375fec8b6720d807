import numpy as np
import pytest

from tests.launching import TOY, train
from tests.support import idioms
from tests.support.launches import here, task, words


@pytest.mark.slow
def test_data_from_elsewhere_that_changes_is_noticed(run):
    settings = [TOY, task("FromElsewhere"), "run.time_limit=0.001"]
    for _ in range(2):
        assert train(run, *settings).ok().err == ""
    train(run, *settings, env={"SCALE": "2"}).refused("other examples")
    train(run, *settings, env={"ROWS": "49"}).refused("50 examples, and now has 49")


@pytest.mark.parametrize(
    ("idiom", "told"),
    [
        (idioms.Resting, "model trains in eval mode, so its dropout is off"),
        (idioms.Half, "small updates vanish in weights that are bf16"),
        (idioms.OwnGenerator, "the train dataset has its own generator"),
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


def test_what_forward_appends_counts_once_on_one_process_and_is_refused_on_two(run, tmp_path):
    assert here(run, idioms.Appending)["metrics"]["val/seen"] == idioms.ROWS
    train(tmp_path / "two", *words(idioms.Appending), processes=2).refused("self.errors_seen", "Collect")
