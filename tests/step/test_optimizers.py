import json

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from torch.utils.data import default_collate

import train as train_py
from tests.launching import TOY, curve, outcome, train
from tests.support import algorithms, idioms
from tests.support.idioms import BATCH, STEPS, plain_loop, rows
from tests.support.launches import here, many, words

from accelerate_template import build_optimizer, evaluate_run, load_config, load_task
from accelerate_template.task import build_task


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


def test_biases_and_norm_weights_do_not_decay():
    model = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.LayerNorm(2))
    optimizer = build_optimizer({"_target_": "torch.optim.AdamW", "weight_decay": 0.5}, model.parameters())
    assert [(len(group["params"]), group["weight_decay"]) for group in optimizer.param_groups] == [(1, 0.5), (3, 0)]


@pytest.mark.slow
def test_another_batch_size_under_epochs_keeps_the_schedule_at_the_share_done(run):
    settings = [TOY, "train.epochs=4", "schedule.kind=linear", "schedule.warmup=0", "optim.lr=0.01"]
    for _ in range(3):
        train(run, *settings, "train.batch_size=29", "run.time_limit=0.001").ok()
    train(run, *settings, "train.batch_size=203", "run.allow_changes=true").ok()
    assert curve(run, "lr")[3:] == pytest.approx([0.01 * (1 - (87 + 203 * step) / 812) for step in range(4)])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("processes", "setting"), [(1, "seed=0"), (2, "train.micro_batch_size=5"), (2, "distributed.fsdp=true")]
)
def test_a_gan_with_clipping_equals_a_hand_written_loop(processes, setting, run):
    settings = words(
        algorithms.GAN, "clip.mode=auto", "clip.percentile=10", f"train.steps={2 * STEPS}", setting, f"run.dir={run}"
    )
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


@pytest.mark.slow
def test_a_branch_scales_the_tasks_own_schedule_and_can_turn_ours_off(tmp_path):
    here(tmp_path / "own", idioms.Halving, "checkpoint.keep_every=6")
    here(tmp_path / "lower", idioms.Halving, f"run.branch_from={tmp_path}/own/checkpoints/step-6", "optim.lr=0.001")
    assert curve(tmp_path / "lower", "lr")[6:] == pytest.approx([0.001 * 0.5 ** (n // 4) for n in range(6, STEPS)])
    here(tmp_path / "cosine", idioms.Base, "schedule.kind=cosine", "checkpoint.keep_every=6")
    here(tmp_path / "off", idioms.Base, f"run.branch_from={tmp_path}/cosine/checkpoints/step-6")
    assert set(curve(tmp_path / "off", "lr")[6:]) == {0.05}


def test_an_optimizer_with_eval_is_evaluated_and_exported_there(run):
    found = here(run, idioms.Switching)
    task = build_task(load_config([run / "config.yaml"]))
    (optimizer,) = task.optimizers()
    task.optimizers = lambda: [optimizer]
    optimizer.train()
    plain_loop(task)
    optimizer.eval()
    torch.testing.assert_close(load_file(run / "model.safetensors"), task.model.state_dict())
    assert found["metrics"]["val/bias"] == pytest.approx(task.model[-1].bias.item())
    assert evaluate_run(run, "best")["val/loss"] == found["best"]["value"]


@pytest.mark.slow
def test_an_own_scheduler_is_named_and_the_logged_rate_is_the_one_used(tmp_path, capsys):
    here(tmp_path / "overwritten", idioms.Scheduler, "schedule.kind=constant", "schedule.warmup=0")
    assert capsys.readouterr().err.count("schedule.kind=none") == 1
    assert len(set(curve(tmp_path / "overwritten", "lr"))) == 1
    here(tmp_path / "own", idioms.Scheduler)
    task, expected = build_task(load_config(overrides=words(idioms.Scheduler))), []
    for _ in task.optimizers() * STEPS:
        expected.append(task.scheduler.get_last_lr()[0])
        task.optimizer.step(), task.scheduler.step()
    assert curve(tmp_path / "own", "lr") == expected


@pytest.mark.parametrize(("kind", "after"), [("constant", [1] * 12), ("linear", [1 - n / 12 for n in range(12)])])
def test_more_schedules(kind, after, run):
    here(run, idioms.Base, f"schedule.kind={kind}", "schedule.warmup=4")
    assert curve(run, "lr") == pytest.approx([0.05 * share for share in [0.25, 0.5, 0.75, 1, *after]])


def test_a_group_that_comes_later_follows_the_schedule(run):
    config = load_config(
        overrides=words(idioms.LaterGroup, "schedule.kind=linear", "schedule.warmup=0", f"run.dir={run}")
    )
    train_py.train(config)
    groups = json.loads((run / "checkpoints" / f"step-{STEPS}" / "state.json").read_text())["state"]["optimizers"]
    assert [group["lr"] for group in groups["Adam-0"]["param_groups"]] == pytest.approx([0.05 / STEPS, 0.01 / STEPS])


def test_decay_all_is_plain_torchs_weight_decay(tmp_path):
    here(tmp_path / "ours", idioms.Unfreezing, "train.decay_all=true", "optim.weight_decay=0.1")
    task = build_task(load_config(overrides=words(idioms.Unfreezing)))
    task.optimizers = lambda: [torch.optim.AdamW(task.parameters(), 0.05, weight_decay=0.1)]
    torch.testing.assert_close(load_task(tmp_path / "ours").state_dict(), plain_loop(task)[0])


@pytest.mark.slow
def test_a_schedulers_changed_argument_wins_in_a_branch(run, tmp_path, capsys):
    here(run, idioms.Decaying, "checkpoint.keep_every=3")
    here(branch := tmp_path / "branch", idioms.Decaying, f"run.branch_from={run}/checkpoints/step-3", "task.gamma=0.9")
    assert curve(branch, "lr")[3:] == pytest.approx([0.05 * 0.5 * 0.9 ** (n // 2 - 1) for n in range(3, STEPS)])
    assert "has another gamma" in capsys.readouterr().err
    here(again := tmp_path / "again", idioms.Decaying, f"run.branch_from={run}/checkpoints/step-3")
    assert outcome(again)[0] == outcome(run)[0] and capsys.readouterr().err == ""
