"""Any layout trains the model that a plain loop does."""

import copy
import json
import math
import os

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from ..launching import TOY, assert_close, curve, outcome, script, summary, train
from ..toy import Net, examples
from accelerate_template import load_config
from accelerate_template.data.splits import training_loader
from accelerate_template.task import build_task


def noted(folder, name, rank=0):
    return [list(map(float, line.split())) for line in (folder / f"{name}-{rank}").read_text().splitlines()]


def masked_loss(model, rows):
    x, y, mask = (torch.stack([row[key] for row in rows]) for key in ("x", "y", "mask"))
    return (model(x) - y)[mask].square().mean()


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    """Forty steps with nothing of ours, on the batches that a run noted."""
    folder = tmp_path_factory.mktemp("plain")
    train(folder / "run", TOY, f"task.notes={folder}").ok()
    torch.manual_seed(0)
    model, data = Net(), examples("train")
    average = copy.deepcopy(model)
    groups = [
        {"params": [p for p in model.parameters() if p.ndim == dim], "weight_decay": 0.01 * (dim - 1)} for dim in (1, 2)
    ]
    optimizer, losses, norms = torch.optim.AdamW(groups), [], []
    for step, indices in enumerate(noted(folder, "seen")):
        for group in optimizer.param_groups:
            group["lr"] = 0.01 * ((step + 1) / 2 if step < 2 else (1 + math.cos(math.pi * (step - 2) / 38)) / 2)
        optimizer.zero_grad()
        loss = masked_loss(model, [data[int(index)] for index in indices])
        loss.backward()
        losses.append(loss.item())
        norms.append(torch.cat([p.grad.flatten() for p in model.parameters()]).norm().item())
        if len(norms) >= 10:
            torch.nn.utils.clip_grad_norm_(model.parameters(), np.percentile(norms, 10))
        optimizer.step()
        decay = min(0.99, (1 + step) / (10 + step))
        for mean, now in zip(average.parameters(), model.parameters(), strict=True):
            mean.data = decay * mean.data + (1 - decay) * now.data
    val = {key: [masked_loss(m, examples("val")).item()] for key, m in [("val/loss", model), ("val_ema/loss", average)]}
    return {"train/loss": losses, "grad_norm": norms, **val}


def assert_plain(run, plain):
    for key, expected in plain.items():
        assert curve(run, key)[-len(expected) :] == pytest.approx(expected, abs=1e-5, rel=1e-5), key
    assert summary(run)["val_count"] == sum(row["mask"].sum() for row in examples("val"))


@pytest.mark.parametrize("processes", [1, 2, 3])
@pytest.mark.parametrize("micro_batch", [7, 16])
def test_processes_and_micro_batches_match_the_plain_loop(processes, micro_batch, plain, run):
    train(run, TOY, f"train.micro_batch_size={micro_batch}", processes=processes).ok()
    assert_plain(run, plain)


def test_fsdp_matches_the_plain_loop_with_half_of_the_state_on_each_rank(plain, run, tmp_path):
    settings = ["distributed.fsdp=true", "distributed.activation_checkpointing=true", "train.micro_batch_size=16"]
    train(run, TOY, *settings, f"task.notes={tmp_path}", processes=2).ok()
    assert_plain(run, plain)
    train(tmp_path / "ddp", TOY, processes=2).ok()
    assert_close(run, tmp_path / "ddp")
    assert [noted(tmp_path, "held", rank)[-1] for rank in (0, 1)] == [[summary(run)["params"] / 2] * 2] * 2


def test_a_checkpoint_moves_between_fsdp_ddp_and_one_process(plain, run):
    for processes, fsdp in [(2, True), (1, False), (2, True), (3, True), (2, False)]:
        train(run, TOY, f"distributed.fsdp={fsdp}", "run.time_limit=0.001", processes=processes).ok()
    train(run, TOY, "distributed.fsdp=true", processes=3).ok()
    assert_plain(run, plain)
    assert [json.loads(line)["world_size"] for line in (run / "launches.jsonl").open()] == [2, 1, 2, 3, 2, 3]


def test_a_run_moved_from_two_to_three_to_one_sees_each_example_once(run, tmp_path):
    for processes, limit in [(2, 0.001), (3, 0.001), (1, "null")]:
        train(run, TOY, "train.epochs=1", f"task.notes={tmp_path}", f"run.time_limit={limit}", processes=processes).ok()
    seen = [index for rank in range(3) for line in noted(tmp_path, "seen", rank) for index in line]
    assert sorted(seen) == list(range(203)) and summary(run)["step"] == 5


@pytest.mark.parametrize("fsdp", [False, True])
def test_idle_ranks_and_fully_masked_batches_change_nothing(fsdp, tmp_path):
    settings = [TOY, "train.batch_size=2", "task.augment=true", "eval.every=40"]
    train(tmp_path / "one", *settings).ok()
    train(tmp_path / "three", *settings, f"distributed.fsdp={fsdp}", "data.workers=1", processes=3).ok()
    assert None in curve(tmp_path / "one")
    assert_close(tmp_path / "three", tmp_path / "one", 1e-4)


def test_under_a_time_budget_all_ranks_follow_one_clock(run, tmp_path):
    settings = [TOY, "train.time=1s", "task.step_seconds=0.01", f"task.notes={tmp_path}"]
    train(run, *settings, "run.time_limit=0.001", processes=2).ok()
    train(run, *settings, processes=2).ok()
    assert noted(tmp_path, "sum", 0) == noted(tmp_path, "sum", 1)
    assert summary(run)["status"] == "finished" and summary(run)["train_seconds"] >= 1 and summary(run)["step"] <= 100


def test_the_others_wait_for_preparation_longer_than_the_timeout(run):
    train(run, TOY, "train.steps=1", "task.prepare_seconds=6", "distributed.timeout=5", processes=2).ok()
    assert summary(run)["world_size"] == 2


def test_processes_do_not_race_on_an_empty_cache(run, tmp_path):
    result = train(run, "train.steps=1", processes=3, env={"HF_DATASETS_CACHE": str(tmp_path / "cache")}).ok()
    assert result.out.count("1,797 rows") == 1
    train(tmp_path / "one", "train.steps=1", env={"HF_DATASETS_CACHE": str(tmp_path / "alone")}).ok()
    assert sorted(os.listdir(tmp_path / "cache/prepared")) == sorted(os.listdir(tmp_path / "alone/prepared"))


def test_a_late_batch_is_reached_without_fetching_the_earlier_ones():
    task, fetched, cpu = build_task(config := load_config(["tests/toy.yaml"])), [], torch.device("cpu")
    loader, _ = training_loader(task, task.dataset("train"), config.train, config.data, config.seed, cpu)
    loader.collate = fetched.extend
    next(loader.load(cpu, examples=50 * 1_000_000))
    assert len(fetched) == 50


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
    for processes in (1, 2):
        folder = f"run.dir={tmp_path / str(processes)}"
        result = script(tmp_path / "count.py", folder, *settings, "checkpoint.every=99", processes=processes).ok()
        assert set(result.err.splitlines()) == {f"1 {processes - 1}"}
