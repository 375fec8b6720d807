"""A run keeps its settings, and is never passed off as that of other code or data."""

import numpy as np
import pytest

from tests.launching import assert_close, train
from tests.support.launches import train_here
from tests.support.releases import copy_of, stored

from accelerate_template import UserError, load_config
from accelerate_template.tools.sweep import plan_sweep

DATA = "tests/releases/v0_3/data"
FEW = "train.steps=14 eval.every=4 log.every=2 checkpoint.keep=1 checkpoint.best_metric=null"
TABLE = f"data.path={DATA}/table.csv data.target=sold model.width=4 train.batch_size=16 {FEW}".split()
LORA = f"""--config=configs/finetune.yaml model.name={DATA}/model task.lora_rank=2 optim.lr=1e-2 train.batch_size=4
data.path={DATA}/chats.jsonl task.samples=1 task.sample_length=3 {FEW}""".split()


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "command"), [("table", TABLE), ("lora", LORA)])
def test_a_stored_run_continues_under_its_old_command_though_defaults_have_changed(kind, command, run):
    copy_of(3, f"{kind}-stopped", run)
    assert "clip.percentile=10" in train(run, *command).ok().out
    assert_close(run, stored(3, f"{kind}-finished"), 1e-4)


@pytest.mark.slow
def test_so_do_its_branches_replays_and_sweeps(run, tmp_path):
    copy_of(3, "table-stopped", parent := run / "seed=0")
    train(tmp_path / "branch", *TABLE, f"run.branch_from={parent}/checkpoints/step-7").ok()
    assert_close(tmp_path / "branch", stored(3, "table-finished"), 1e-4)
    assert "agrees with the log" in train(parent, *TABLE, "run.replay=6").ok().out
    jobs = plan_sweep([], [*TABLE, f"run.dir={run}", "train.tf32=true", "seed=1,0"])
    assert [(job.folder == parent, job.config.clip.percentile == 10) for job in jobs] == [(False, False), (True, True)]
    with pytest.raises(UserError, match="clip.percentile: was 10"):
        train_here(parent, *TABLE, "clip.percentile=50")


def test_a_sweep_does_not_take_a_swept_value_for_the_default(run):
    copy_of(3, "table-finished", run / "clip.percentile=10")
    assert not plan_sweep([], [*TABLE, f"run.dir={run}"])[0].is_finished


def test_a_launchs_own_keys_are_not_kept(run):
    train_here(run, *TABLE, "run.time_limit=0.0001", "log.layers=true", "optim.eps=0.1")
    config = load_config(overrides=[*TABLE, f"run.dir={run}"])
    assert (config.run.time_limit, config.log.layers, config.optim["eps"]) == (None, False, 0.1)


@pytest.mark.slow
def test_a_tasks_own_files_are_guarded_as_data_path_is(run, tmp_path):
    settings = [
        "task._target_=tests.support.awkward.OwnFiles",
        "data.path=null",
        "train.steps=3",
        f"task.file={tmp_path}/x.npy",
    ]
    np.save(tmp_path / "x.npy", rows := np.random.default_rng(0).normal(size=(500, 4)).astype("float32"))
    train_here(run, *settings, "run.time_limit=0.0001")
    np.save(tmp_path / "x.npy", np.nextafter(rows, 9))  # as another processor may round
    train_here(run, *settings, "run.time_limit=0.0001")
    rows[123, 1] += 1
    np.save(tmp_path / "x.npy", rows)
    with pytest.raises(UserError, match="(?s)the train dataset has other examples.*run.allow_changes"):
        train_here(run, *settings)
    assert "outdated" not in train_here(run, *settings, "run.allow_changes=true") | train_here(run, *settings)
    np.save(tmp_path / "x.npy", rows[1:])
    assert "of earlier data" in train_here(run, *settings)["outdated"]
