"""Algorithms beyond one loss on fixed data, against hand-written loops and on any layout."""

import json

import numpy as np
import pytest
import torch
from torch.utils.data import default_collate

from ..launching import assert_close, curve, outcome, script, summary, train
from . import algorithms
from .habits import BATCH, STEPS, rows
from .test_habits import here, words
from accelerate_template import UserError, load_config, load_task
from accelerate_template.store.checkpoint import Checkpoint
from accelerate_template.task import build_task


def many(processes, *runs, **env):
    return script("tests/system/many.py", json.dumps(runs), processes=processes, env=env)


def gan_by_hand(seed_config):
    """With AutoClip for each network, from that network's own history."""
    task = build_task(seed_config)
    optimizers, data, norms, losses = task.optimizers(), rows("train"), {"judge": [], "forger": []}, []
    for step in range(2 * STEPS):
        batch = default_collate(data[step % 4 * BATCH :][:BATCH])
        for phase, network in [("judge", task.judge), ("forger", task.model)][: 2 - step % 2]:
            task.zero_grad()
            (loss := task.losses(batch, phase).mean()).backward()
            losses += [loss.item()] * (phase == "forger")
            norms[phase].append(torch.nn.utils.get_total_norm([each.grad for each in network.parameters()]).item())
            if len(norms[phase]) >= 10:
                torch.nn.utils.clip_grad_norm_(network.parameters(), np.percentile(norms[phase], 10))
            for optimizer in optimizers[phase] if phase == "forger" else [optimizers[phase]]:
                optimizer.step()
    return task.state_dict(), norms, losses


@pytest.mark.parametrize(
    ("processes", "setting"), [(1, "seed=0"), (2, "train.micro_batch_size=5"), (2, "distributed.fsdp=true")]
)
def test_a_gan_with_clipping_equals_a_hand_written_loop(processes, setting, run):
    settings = words(algorithms.GAN, "clip.mode=auto", f"train.steps={2 * STEPS}", setting, f"run.dir={run}")
    many(processes, [*settings, "run.time_limit=0.001"], [*settings, "run.time_limit=0.001"], settings).ok()
    state, norms, losses = gan_by_hand(load_config(overrides=settings))
    torch.testing.assert_close(load_task(run).state_dict(), state, rtol=1e-8, atol=1e-9)
    assert curve(run, "train/forger/loss") == pytest.approx(losses, rel=1e-9)
    assert {phase: curve(run, f"grad_norm/{phase}") for phase in norms} == {
        k: pytest.approx(v) for k, v in norms.items()
    }


@pytest.mark.slow
@pytest.mark.parametrize("setting", ["train.precision=bf16", "train.precision=fp16", "train.compile=true"])
def test_phases_work_in_mixed_precision_and_compiled(setting, run, tmp_path):
    here(tmp_path / "plain", algorithms.SingleGAN)
    train(run, *words(algorithms.SingleGAN, setting), processes=1 if "compile" in setting else 2).ok()
    tolerance = {"bf16": 0.05, "fp16": 0.2, "true": 1e-4}[setting.partition("=")[2]]  # fp16 skips its first updates
    assert curve(run, "train/judge/loss") == pytest.approx(curve(tmp_path / "plain", "train/judge/loss"), rel=tolerance)
    assert (
        curve(run, "train/judge/loss")[-1] != curve(tmp_path / "plain", "train/judge/loss")[-1] or "compile" in setting
    )


WHOLE_BATCH = [algorithms.Contrastive, algorithms.Terms, algorithms.GatheredTerm]


@pytest.mark.parametrize(("processes", "fsdp"), [(1, False), (2, False), (3, False), (3, True)])
def test_gathered_rows_and_terms_give_the_whole_batchs_loss(processes, fsdp, tmp_path):
    runs = [
        words(
            each, "train.epochs=1", "clip.mode=none", f"distributed.fsdp={fsdp}", f"run.dir={tmp_path / each.__name__}"
        )
        + ["train.micro_batch_size=3"] * (each is algorithms.Terms)
        for each in WHOLE_BATCH
    ]
    assert many(processes, *runs).ok().err == ""
    for kind, settings in zip(WHOLE_BATCH, runs, strict=True):
        task, run, losses = build_task(load_config(overrides=settings)), tmp_path / kind.__name__, []
        (optimizer,), data, val = task.optimizers(), task.dataset("train"), task.dataset("val")
        for start in range(0, 37, BATCH):
            optimizer.zero_grad()
            (loss := task.whole_loss(default_collate(data[start:][:BATCH]))).backward()
            losses.append(loss.item())
            optimizer.step()
        torch.testing.assert_close(load_task(run).state_dict(), task.state_dict(), rtol=1e-7, atol=1e-8)
        assert curve(run) == pytest.approx(losses, rel=1e-9)
        found = summary(run)
        if kind is algorithms.Terms:
            assert found["metrics"]["val/loss"] == pytest.approx(task.whole_loss(default_collate(val)).item())
            assert found["metrics"]["val/loss"] == sum(found["metrics"][f"val/loss/{n}"] for n in ("labelled", "all"))
        if kind is algorithms.Contrastive:
            pieces = [val[start:][:BATCH] for start in range(0, 26, BATCH)]
            expected = sum(task.whole_loss(default_collate(each)).item() * len(each) for each in pieces) / 26
            assert (found["metrics"]["val/loss"], found["val_count"]) == (pytest.approx(expected), 26)
            assert found["metrics"]["val/own"] == pytest.approx(default_collate(val)["y"].mean().item())


def test_micro_batches_under_gather_are_told(run, capsys):
    here(run, algorithms.Contrastive, "train.micro_batch_size=4", "eval.batch_size=12")
    assert capsys.readouterr().err.count("train.micro_batch_size changes this loss") == 1


def test_an_order_holds_with_epochs_workers_processes_and_a_resume(run, tmp_path):
    settings = words(algorithms.Weighted, "train.epochs=20")
    assert here(tmp_path / "one", algorithms.Weighted, "train.epochs=20")["step"] == 20 * 30 / BATCH
    assert np.mean(curve(tmp_path / "one", "train/heavy")) == pytest.approx(36 / 48, abs=0.06)
    assert not any(curve(tmp_path / "one", "train/never")) and len(set(curve(tmp_path / "one", "train/index"))) > 20
    spread = [*settings, "data.workers=2", f"run.dir={run}"]
    many(2, [*spread, "run.time_limit=0.001"], spread).ok()
    assert_close(run, tmp_path / "one", 1e-6)


@pytest.mark.parametrize(
    ("settings", "is_read_again"),
    [(["task.kind=saved"], False), (["task.kind=plain", "task.acts=false"], True), (["task.kind=batches"], True)],
)
def test_an_own_iterable_resumes_exactly_and_is_free_of_the_layout(settings, is_read_again, run, tmp_path):
    settings = words(algorithms.Online, *settings, "data.workers=1")
    many(2, [*settings, f"run.dir={tmp_path / 'unbroken'}"]).ok()
    assert -9 in many(2, [*settings, f"run.dir={run}"], KILL_AT="11").statuses
    assert ("are read again" in many(2, [*settings, f"run.dir={run}"]).ok().err) == is_read_again
    assert outcome(run) == outcome(tmp_path / "unbroken")
    here(tmp_path / "one", algorithms.Online, *settings[1:])
    assert_close(run, tmp_path / "one", 1e-7)


def test_nothing_of_an_iterable_is_read_ahead(run):
    here(run, algorithms.Online, "train.steps=2")
    assert Checkpoint(run / "checkpoints" / "step-2").read("data")["own"]["place"] == 2 * BATCH


def test_processes_that_read_different_items_are_stopped(run):
    train(run, *words(algorithms.Online, "task.drift=1e-9"), processes=2).refused(
        "different training examples", status=1
    )


@pytest.mark.parametrize(
    ("task", "settings", "told"),
    [
        (algorithms.Misused, ["task.flaw=shared"], "model.0.weight is in two optimizers"),
        (algorithms.NoPhase, ["task.flaw=no_phase"], "needs `forward(self, batch, phase=None)`"),
        (algorithms.Misused, ["task.flaw=endless", "train.epochs=1"], "not train.epochs"),
        (algorithms.Misused, ["task.flaw=rows"], "some has 3 for 12 examples"),
        (algorithms.Misused, ["task.flaw=pickle"], "data/own/generator is a Generator, which cannot be saved"),
        (algorithms.Misused, ["task.flaw=terms"], "needs count_items"),
        (algorithms.Misused, ["task.flaw=order"], "whole numbers from 0 to 47"),
        (algorithms.Misused, ["task.flaw=length"], "13 indices for epoch 1, but 12"),
        (algorithms.Misused, ["task.flaw=loader"], "returns a DataLoader"),
        (algorithms.Miscounted, [], "count_items gave 12 for loss/labelled"),
        (algorithms.GAN, ["log.trackers=[tensorbored]"], "but not tensorbored"),
        (algorithms.GAN, ["log.trackers=[aim]"], "aim is not installed"),
        (algorithms.GAN, ["run.branch_from=tests"], "is not a checkpoint folder"),
        (algorithms.GAN, ["eval.splits=[test]"], "there is no val/loss; did you mean test/loss"),
    ],
)
def test_bad_use_is_named_and_leaves_no_folder(task, settings, told, run):
    with pytest.raises(UserError) as error:
        here(run, task, *settings)
    assert told in str(error.value) and not run.exists()
