"""test_configs.py names what is wrong with a task."""

import pytest

from .launching import TOY
from .test_configs import check_exactness
from accelerate_template import load_config


@pytest.mark.slow
@pytest.mark.parametrize(
    ("flaw", "explanation"),
    [
        ("task.flaw=unseeded", "unseeded randomness"),
        ("task.flaw=forgetful", "state that checkpoints lack"),
        ("task.flaw=count", "a wrong count"),
        ("model.batch_norm=true", "BatchNorm1d"),
        ("task.flaw=tally", "The buffer seen"),
    ],
)
def test_a_flaw_is_explained(flaw, explanation, tmp_path):
    with pytest.raises(pytest.fail.Exception, match=explanation):
        check_exactness(tmp_path, [TOY, flaw, "model.dropout=0.2"])


@pytest.mark.slow
def test_dropout_alone_is_no_flaw(tmp_path):
    check_exactness(tmp_path, [TOY, "model.dropout=0.2"])


def test_a_config_whose_data_is_out_of_reach_is_skipped(tmp_path):
    with pytest.raises(pytest.skip.Exception, match="elsewhere.csv"):
        check_exactness(tmp_path, ["data.path=elsewhere.csv"])


def test_the_default_config_is_free_of_dropout_and_has_every_utility_on():
    config = load_config()
    assert not config.model.get("dropout")
    assert (config.clip.mode, config.schedule.kind, config.ema.decay is None) == ("auto", "cosine", False)
