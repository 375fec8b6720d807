import json
import os

import pytest
import torch
from torch.profiler import ProfilerActivity, profile

from tests import stand_ins
from tests.launching import script
from tests.support.launches import FSDP

from accelerate_template import load_config
from accelerate_template.task import build_task


def measured_peak(config):
    """The most that torch's allocator holds in two real steps, with an EMA."""
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        task = build_task(config)
        optimizers, averages = task.optimizers(), [each.detach().clone() for each in task.parameters()]
        batch = task.dataset("train")[torch.arange(config.train.batch_size).numpy()]
        for _ in range(2):
            task.zero_grad()
            task(batch)["loss"].total.backward()
            [optimizer.step() for optimizer in optimizers]
    events = sorted(
        (each for each in profiler.profiler.kineto_results.events() if each.name() == "[memory]"),
        key=lambda each: each.start_ns(),
    )
    assert averages
    return torch.tensor([each.nbytes() for each in events]).cumsum(0).max().item() / 2**30


@pytest.mark.slow
@pytest.mark.parametrize(
    "shape", [["model.width=384", "train.batch_size=2"], ["model.width=96", "train.batch_size=64"]]
)
def test_a_plan_is_within_a_fifth_of_the_measured_peak(shape, tmp_path):
    settings = [*stand_ins.lm(tmp_path), "task.muon_lr=null", *shape]
    found = json.loads(script("plan.py", "--config=configs/lm.yaml", *settings).ok().out)
    measured = measured_peak(load_config(["configs/lm.yaml"], settings))
    print(found["peak_gib"] / measured)
    assert found["peak_gib"] == pytest.approx(measured, rel=0.2)


@pytest.mark.slow
def test_a_plan_for_70b_needs_no_weights_and_says_what_to_change(tmp_path):
    from transformers import LlamaConfig

    settings = ["--config=configs/finetune.yaml", *stand_ins.finetune(tmp_path), FSDP, "train.precision=bf16"]
    os.remove(tmp_path / "tiny" / "model.safetensors")
    shape = {"hidden_size": 8192, "intermediate_size": 28672, "num_attention_heads": 64, "num_key_value_heads": 8}
    LlamaConfig(num_hidden_layers=int(os.environ.get("LAYERS", 8)), **shape).save_pretrained(tmp_path / "tiny")
    result = script("plan.py", "--processes=32", "--card-gib=4", *settings).ok()
    found = json.loads(result.out)
    print(found, result.err)
    share = found["params"] * 4 / 32 / 2**30
    expected = {"weights": share, "gradients": share, "optimizer": 2 * share, "ema": 0}
    assert {name: found["parts"][name] for name in expected} == pytest.approx(expected, rel=0.01)
    assert found["params"] > 7e9 and found["checkpoint_gib"] == pytest.approx(3 * 32 * share, rel=0.01)
    assert "does not fit a card of 4 GiB" in result.err and "activation_checkpointing=true" in result.err


@pytest.mark.slow
@pytest.mark.parametrize("micro_batch_size", [2, 4])
def test_with_overlap_a_plan_is_within_a_twentieth_of_the_measured_peak(micro_batch_size, run, tmp_path):
    settings = ["--config=configs/lm.yaml", *stand_ins.lm(tmp_path), "task.muon_lr=null", "model.width=384"]
    settings += ["train.batch_size=8", f"train.micro_batch_size={micro_batch_size}", "train.steps=3", "eval.splits=[]"]
    settings += ["distributed.overlap=true", "train.precision=fp32"]
    found = json.loads(script("plan.py", "--processes=2", *settings).ok().out)
    measured = float(
        script("tests/support/peak_memory.py", *settings, f"run.dir={run}", processes=2).ok().err.split()[-1]
    )
    print(found, measured)
    assert found["peak_gib"] == pytest.approx(measured, rel=0.05)
