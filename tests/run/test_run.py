import random
import signal

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

import train as train_py
from template.models.mlp import MLP
from tests.launching import TOY, curve, outcome, rows, summary, train
from tests.support import idioms
from tests.support.launches import FSDP, here, words

from accelerate_template import RunError, UserError, load_config, load_task


@pytest.mark.slow
def test_the_default_run_learns_and_writes_its_folder(run):
    result = train(run).ok()
    found = summary(run)
    assert found["metrics"]["val/accuracy"] >= 0.97 and found["metrics"]["val_ema/accuracy"] >= 0.97
    assert (found["status"], found["step"], found["val_count"]) == ("finished", 1000, round(1797 * 0.2))
    assert found["params"] == 65 * 128 + 129 * 128 + 129 * 10
    assert sorted(path.name for path in (run / "checkpoints").iterdir()) == ["step-1000", "step-500"]
    assert load_config([run / "config.yaml"]) == load_config(overrides=[f"run.dir={run}"])
    MLP(64, 10).load_state_dict(load_file(run / "model.safetensors"))
    assert result.err == "" and "\r" not in result.out


def test_clipping_and_the_ema_can_be_turned_off(run):
    train(run, TOY, "clip.mode=none", "ema.decay=null").ok()
    assert set(curve(run, "clip_threshold")) == {None} and not curve(run, "val_ema/loss")
    assert not (run / "ema.safetensors").exists()


@pytest.mark.slow
def test_evaluation_is_outside_the_timer(run):
    train(run, TOY, "train.steps=2", "eval.every=1", "task.eval_seconds=0.5", "task.step_seconds=0.05").ok()
    found = summary(run)
    assert found["eval_seconds"] >= 2 and found["train_seconds"] >= 0.1
    assert found["train_seconds"] + found["eval_seconds"] <= found["wall_seconds"]


@pytest.mark.slow
def test_how_often_a_run_looks_at_itself_changes_nothing(tmp_path):
    noisy = [TOY, "model.dropout=0.2", "task.augment=true"]
    train(tmp_path / "a", *noisy).ok()
    train(tmp_path / "b", *noisy, "eval.every=3", "log.every=7", "checkpoint.every=99", "log.profile=2").ok()
    assert outcome(tmp_path / "a")[0] == outcome(tmp_path / "b")[0]
    assert [row["step"] for row in rows(tmp_path / "b") if "lr" in row] == [7, 14, 21, 28, 35, 40]
    assert "aten::addmm" in (tmp_path / "b" / "trace.json").read_text()


@pytest.mark.slow
@pytest.mark.parametrize("processes", [1, 2])
@pytest.mark.parametrize(
    ("mistake", "words"),
    [
        ("optim.learning_rate=1", "optim.lr"),
        ("--config=nowhere.yaml", "nowhere.yaml"),
        ("data.path=nowhere.csv", "nowhere.csv"),
        ("data.target=lable", "did you mean label"),
        ("optim.lr=-1", "optim"),
        ("checkpoint.best_metric=val/acuracy", "val/accuracy"),
    ],
)
def test_a_mistake_is_one_message_and_leaves_nothing(mistake, words, processes, run):
    train(run, mistake, processes=processes).refused(words)
    assert not run.exists()


@pytest.mark.parametrize("setting", ["train.batch_size=1e12", "train.epochs=1e308", "train.steps=1e18"])
def test_an_absurd_size_is_refused_before_a_folder_exists(setting, run):
    train(run, setting).refused(setting.partition("=")[0], "less than")
    assert not run.exists()


def test_a_run_with_nothing_to_learn_from_fails(tmp_path):
    with pytest.raises(RunError, match="no step had anything to learn from"):
        here(tmp_path / "unlabelled", idioms.Unlabelled)
    assert summary(tmp_path / "unlabelled")["status"] == "failed"
    with pytest.raises(UserError, match="does not depend on any parameter"):
        here(tmp_path / "detached", idioms.Detached)
    assert not (tmp_path / "detached").exists()


def test_a_run_out_of_patience_says_so(run):
    here(run, idioms.Base, "train.patience=1", "checkpoint.best_metric=val/loss", "checkpoint.best_mode=max")
    with pytest.raises(UserError, match="raise train.patience"):
        train_py.train(load_config([run / "config.yaml"], ["train.steps=500", "run.allow_changes=true"]))


@pytest.mark.parametrize(
    ("fault", "told"), [("evaluate", "vector must be one number"), ("state", "handle is a object")]
)
def test_a_fault_shows_after_the_first_step_and_leaves_nothing(fault, told, run, capsys):
    endless = ["train.steps=100000000", "eval.every=100000000", "checkpoint.every=100000000"]
    with pytest.raises(UserError, match=told):
        here(run, idioms.Faulty, f"task.fault={fault}", *endless)
    assert not run.exists() and "step 1 " not in capsys.readouterr().out


@pytest.mark.slow
def test_train_can_be_called_again_and_leaves_the_caller_as_it_was(tmp_path):
    def handlers_and_draws():
        handlers = [signal.getsignal(each) for each in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1)]
        return handlers, random.random(), np.random.rand(), torch.rand(()).item()

    def seed():
        random.seed(5), np.random.seed(5), torch.manual_seed(5)

    seed()
    expected = handlers_and_draws()
    seed()
    first = here(tmp_path / "a", idioms.Noisy)
    with pytest.raises(UserError):
        here(tmp_path / "b", idioms.Detached)
    second = here(tmp_path / "b", idioms.Noisy, "train.steps=5", "seed=1")
    load_task(tmp_path / "a")
    assert handlers_and_draws() == expected
    assert first == summary(tmp_path / "a") == here(tmp_path / "a", idioms.Noisy) and second["step"] == 5
    train(tmp_path / "alone", *words(idioms.Noisy, "train.steps=5", "seed=1")).ok()
    assert outcome(tmp_path / "b") == outcome(tmp_path / "alone")
    with pytest.raises(UserError, match="train.precision is bf16, but this process has already used fp32"):
        here(tmp_path / "c", idioms.Base, "train.precision=bf16")


@pytest.mark.slow
@pytest.mark.parametrize(("processes", "layout"), [(1, "seed=0"), (2, "seed=0"), (2, FSDP)])
def test_a_fault_keeps_the_work_and_the_same_command_ends_exactly(processes, layout, run, tmp_path):
    settings = [
        TOY,
        "task._target_=tests.support.poisoned.Failing",
        "model.dropout=0.2",
        "model.batch_norm=true",
        layout,
    ]
    settings += ["checkpoint.every=12", "checkpoint.keep=1", "checkpoint.best_metric=null", "train.micro_batch_size=13"]
    settings += ["distributed.overlap=true"]
    train(tmp_path / "unbroken", *settings, processes=processes).ok()
    for place, step, cause in [("backward", 16, "out of memory"), ("evaluate", 20, "no such metric")]:
        told = train(run, *settings, processes=processes, env={"FAIL_IN": place}).err
        assert cause in told and "poisoned.py" in told and "to go on:   python " in told
        assert ("in step 17" if place == "backward" else "evaluation after step 20") in told
        assert (run / "checkpoints" / "step-12").exists()
        is_saved = layout != FSDP  # where rank 1 has only a part of the state
        assert (f"Step {step} is saved" in told) == (run / "checkpoints" / f"step-{step}").exists() == is_saved
    train(run, *settings, processes=processes).ok()
    assert outcome(run) == outcome(tmp_path / "unbroken")
