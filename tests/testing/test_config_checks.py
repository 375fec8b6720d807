"""test_configs.py names what is wrong with a task."""

import sys

import pytest

from tests.launching import TOY, script
from tests.support.chats import FINETUNE

from accelerate_template import load_config
from accelerate_template.testing import config_checks
from accelerate_template.testing.config_checks import check_exactness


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


def test_a_model_that_is_out_of_reach_is_skipped_and_one_that_is_broken_is_not(tmp_path):
    with pytest.raises(pytest.skip.Exception, match="nobody/nothing"):
        check_exactness(tmp_path, [FINETUNE, "model.name=nobody/nothing"])
    (tmp_path / "config.json").write_text("{")
    with pytest.raises(AssertionError, match="cannot read the model"):
        check_exactness(tmp_path, [FINETUNE, f"model.name={tmp_path}"])


def test_the_default_config_is_free_of_dropout_and_has_every_utility_on():
    config = load_config()
    assert not config.model.get("dropout")
    assert (config.clip.mode, config.schedule.kind, config.ema.decay is None) == ("auto", "cosine", False)


@pytest.mark.slow
def test_state_that_is_lost_only_later_is_named_with_its_step_and_key(tmp_path, monkeypatch):
    monkeypatch.setenv("SECONDS_A_RUN", "1.5")
    with pytest.raises(pytest.fail.Exception, match=r"first at step \d+ in train/loss, after a resume from step"):
        check_exactness(tmp_path, [TOY, "task.flaw=late"])


@pytest.mark.slow
def test_the_check_of_a_machine_prints_its_table(monkeypatch, capsys):
    monkeypatch.setattr(config_checks, "SECONDS_TO_LEARN", 0.5)
    monkeypatch.setattr(sys, "argv", ["check", TOY, "model.dropout=0.2"])
    with pytest.raises(SystemExit, match="False"):
        config_checks.main()
    table = [line.split(" | ")[:2] for line in capsys.readouterr().out.splitlines()[2:9]]
    assert table == [
        [f"| {name}", "ok"] for name in ("device", "learns", "resumes", "samples", "DDP", "FSDP", "FSDP in bf16")
    ]


@pytest.mark.slow
def test_a_run_that_may_use_a_gpu_is_not_forked(run, tmp_path):
    (tmp_path / "look.py").write_text("import sys\nprint('accelerate' in sys.modules)\n")
    assert [script(tmp_path / "look.py", env={"ACCELERATE_USE_CPU": on}).ok().out for on in ("true", "false")] == [
        "True\n",
        "False\n",
    ]
