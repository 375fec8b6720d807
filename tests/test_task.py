"""What a task can ask of its run: map_shares, log_metrics, end_run, the step's metrics and a reference model."""

import pytest
import torch
from safetensors.torch import load_file

from tests.launching import assert_close, curve, outcome, summary, train
from tests.support.launches import FSDP, as_if_large, here, many, words
from tests.support.on_policy import Anchored, Blocks, SelfTaught, WithAHead

from accelerate_template import UserError, evaluate_run, load_task

ROLLOUTS = ["train.rollouts=4", "train.batch_size=5"]


@pytest.mark.slow
@pytest.mark.parametrize(("processes", "ranks"), [(2, "0 0 0 1 1"), (3, "0 0 1 1 2")])
def test_shares_give_the_run_of_one_process_under_ddp_and_fsdp(processes, ranks, run, tmp_path):
    here(run, SelfTaught, *ROLLOUTS)
    layouts = {"ddp": "distributed.overlap=true", "fsdp": FSDP}
    runs = [words(SelfTaught, *ROLLOUTS, layouts[name], f"run.dir={tmp_path / name}") for name in layouts]
    many(processes, *runs).ok()
    for name in layouts:
        assert_close(tmp_path / name, run, 1e-6)
        assert (tmp_path / name / "media/val/ranks/step-12.txt").read_text() == ranks


@pytest.mark.slow
def test_a_slow_share_trips_no_timeout(run):
    settings = ["task.slow=5", "distributed.timeout=3", "train.rollouts=1"]
    train(run, *words(SelfTaught, *settings), processes=2).ok()
    assert summary(run)["step"] == 2


def test_the_task_logs_and_reads_the_steps_metrics(run, capsys):
    here(run, SelfTaught, *ROLLOUTS)
    assert curve(run, "train/seen_loss") == curve(run) and curve(run, "train/size") == [7, 0.5, 13]
    assert "train/seen_loss" in capsys.readouterr().out


def test_the_task_can_end_its_run(run):
    found = here(run, SelfTaught, *ROLLOUTS, "task.end_at=4")
    assert (found["status"], found["step"], len(curve(run, "val/loss"))) == ("finished", 5, 2)
    assert evaluate_run(run)["val/loss"] == found["metrics"]["val/loss"]


@pytest.mark.parametrize(
    ("fault", "told"), [("few", "returned 6 results for 7 items"), ("log", "cannot be called in a share")]
)
def test_bad_use_of_a_share_is_named(fault, told, run):
    with pytest.raises(UserError, match=told):
        here(run, SelfTaught, *ROLLOUTS, f"task.fault={fault}")


@pytest.mark.slow
def test_a_reference_has_the_first_weights_also_of_another_run_and_is_stored_once(run, tmp_path):
    here(parent := tmp_path / "parent", Blocks)
    found = here(run, Anchored, f"train.init_from={parent}", "checkpoint.keep_every=6")
    assert curve(run, "train/moved")[0] == 0 < curve(run, "train/moved")[1]
    torch.testing.assert_close(load_task(run).reference.state_dict(), load_file(parent / "model.safetensors"))
    for file in [run / "model.safetensors", run / "ema.safetensors", *run.glob("*/step-*/*.safetensors")]:
        assert not any("reference" in key for key in load_file(file)), file
    (parent / "model.safetensors").unlink()
    assert evaluate_run(run)["val/moved"] == found["metrics"]["val/moved"]
    here(tmp_path / "branch", Anchored, f"run.branch_from={run}/checkpoints/step-6")
    assert outcome(tmp_path / "branch")[0] == outcome(run)[0]


@pytest.mark.slow
def test_a_large_reference_is_sharded_and_survives_a_kill(run, tmp_path):
    here(tmp_path / "parent", Blocks)
    settings = words(Anchored, f"train.init_from={tmp_path / 'parent'}")
    here(tmp_path / "one", Anchored, settings[-1])
    launch = ["train.py", *settings, FSDP, f"run.dir={run}"]
    assert -9 in as_if_large(*launch, processes=2, env={"KILL_AT": "8", "SMALL": "10"}).statuses
    as_if_large(*launch, processes=2, env={"SMALL": "10"}).ok()
    assert_close(run, tmp_path / "one", 1e-6)


def test_init_from_loads_a_plain_run_into_a_larger_task_and_names_the_rest(run, tmp_path, capsys):
    here(tmp_path / "parent", Blocks)
    here(run, WithAHead, f"train.init_from={tmp_path / 'parent'}", "optim.lr=0")
    assert "did not load head" in capsys.readouterr().err
    torch.testing.assert_close(load_task(run).model.state_dict(), load_task(tmp_path / "parent").model.state_dict())
