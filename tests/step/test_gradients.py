import shutil

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from torch.utils.data import default_collate

from tests.launching import ROOT, TOY, assert_close, curve, outcome, rows, script, summary, train
from tests.support import algorithms, idioms
from tests.support.idioms import BATCH
from tests.support.launches import here, many, words
from tests.support.layouts import assert_plain
from tests.toy import Net

from accelerate_template import load_config, load_task
from accelerate_template.store.checkpoint import Checkpoint
from accelerate_template.task import build_task

WHOLE_BATCH = [algorithms.Contrastive, algorithms.Terms, algorithms.GatheredTerm]


@pytest.mark.slow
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
    assert capsys.readouterr().err.count("train.micro_batch_size changes a loss") == 1


@pytest.mark.slow
def test_a_run_that_goes_over_to_fp16_starts_with_a_high_loss_scale(run, tmp_path):
    shutil.copytree(ROOT / "tests/releases/v0_1/runs/one-stopped", released := tmp_path / "released")
    train(run, TOY, "run.time_limit=0.001").ok()
    for folder in (run, released):
        changes = ["train.precision=fp16", "run.allow_changes=true", "run.time_limit=0.001"]
        train(folder, f"--config={folder}/config.yaml", *changes).ok()
        assert (
            Checkpoint(folder / f"checkpoints/step-{summary(folder)['step']}").read("gradients")["loss_scale"] >= 2**15
        )


@pytest.mark.slow
def test_steps_without_a_gradient_do_not_pull_autoclip_to_zero(run):
    here(run, idioms.Mostly, "clip.mode=auto", "clip.percentile=10", "train.steps=60", "eval.every=99")
    norms = [norm for norm in curve(run, "grad_norm") if norm]
    assert len(norms) == 15 and curve(run, "clip_threshold")[-1] == np.percentile(norms, 10)


@pytest.mark.slow
@pytest.mark.parametrize("processes", [1, 2, 3])
@pytest.mark.parametrize("micro_batch", [7, 16])
def test_processes_and_micro_batches_match_the_plain_loop(processes, micro_batch, plain, run):
    train(run, TOY, f"train.micro_batch_size={micro_batch}", processes=processes).ok()
    assert_plain(run, plain)


@pytest.mark.slow
@pytest.mark.parametrize("fsdp", [False, True])
def test_idle_ranks_and_fully_masked_batches_change_nothing(fsdp, tmp_path):
    settings = [TOY, "train.batch_size=2", "task.augment=true", "eval.every=40"]
    train(tmp_path / "one", *settings).ok()
    train(tmp_path / "three", *settings, f"distributed.fsdp={fsdp}", "data.workers=1", processes=3).ok()
    assert None in curve(tmp_path / "one")
    assert_close(tmp_path / "three", tmp_path / "one", 1e-4)


@pytest.mark.slow
def test_fp16_skips_overflows_quietly_and_resumes_its_loss_scale(tmp_path):
    settings = [TOY, "train.precision=fp16", "train.max_bad_steps=1"]
    assert train(tmp_path / "unbroken", *settings).ok().err == ""
    for limit in (0.001, 0.001, "null"):
        train(tmp_path / "resumed", *settings, f"run.time_limit={limit}").ok()
    assert outcome(tmp_path / "resumed") == outcome(tmp_path / "unbroken")
    norms, losses = curve(tmp_path / "resumed", "grad_norm"), curve(tmp_path / "resumed")
    assert norms[0] is None and norms[-1] is not None and losses[-1] < losses[0] / 2


@pytest.mark.slow
def test_a_compiled_runs_checkpoint_continues_uncompiled(plain, run):
    train(run, TOY, "train.compile=true", "run.time_limit=0.001").ok()
    train(run, TOY).ok()
    assert_plain(run, plain)
    assert load_file(run / "model.safetensors").keys() == Net().state_dict().keys()


@pytest.mark.slow
@pytest.mark.parametrize("width", [8, 64])
def test_a_step_that_does_not_log_makes_one_read_and_one_collective(width, tmp_path):
    (tmp_path / "count.py").write_text("""
import runpy, sys, torch, torch.distributed as dist
from collections import Counter
from tests.toy import Toy
calls = Counter()
def count(owner, names, kind):
    for name in names.split():
        original = getattr(owner, name)
        setattr(owner, name, lambda *a, original=original, **k: calls.update([kind]) or original(*a, **k))
count(torch.Tensor, "item __bool__ __float__ __int__ __index__ cpu numpy tolist", "reads")
count(dist, "all_reduce broadcast barrier all_gather reduce gather _broadcast_coalesced", "collectives")
def before_step(self, done):
    if 0.5 < done < 0.9:
        sys.stderr.write(f"{calls['reads']} {calls['collectives']}\\n")
    calls.clear()
Toy.before_step = before_step
runpy.run_path("train.py", run_name="__main__")
""")
    settings = [TOY, f"model.width={width}", "train.micro_batch_size=7", "log.every=99", "eval.every=99"]
    settings += ["checkpoint.every=99", f"run.dir={tmp_path}/run"]
    assert set(script(tmp_path / "count.py", *settings, processes=2).ok().err.splitlines()) == {"1 1"}


@pytest.mark.slow
def test_a_step_that_is_not_finite_touches_nothing_on_any_rank(run):
    result = train(run, TOY, "task.nan_from=0.5", "task.nan_to=0.55", processes=2).ok()
    assert [row["step"] for row in rows(run) if row["train/loss"] is None] == [21, 22]
    assert result.err.count("skipped") == 2 and curve(run, "val_ema/loss")[-1] < 0.3
    last = run / "checkpoints" / "step-40"
    assert len(Checkpoint(last).read("clipper")["history"]) == Checkpoint(last).read("ema")["_extra_state"] == 38


@pytest.mark.slow
def test_many_such_steps_end_the_run_and_spare_the_last_good_checkpoint(run):
    settings = [TOY, "task.nan_from=0.5", "checkpoint.every=2"]
    train(run, *settings, processes=2).refused("10 steps in a row", status=1)
    assert summary(run)["status"] == "failed"
    assert sorted(path.name for path in run.glob("checkpoints/*")) == ["step-18", "step-20", "step-29"]
    last_good, rescued = (Checkpoint(run / "checkpoints" / f"step-{step}").read("task") for step in (20, 29))
    torch.testing.assert_close(rescued, last_good, rtol=0, atol=0)
