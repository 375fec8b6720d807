"""The path for a GPU, on a pretended one."""

import json

import pytest
import torch

from template.models.cnn import RegionMeans
from tests import stand_ins
from tests.launching import TOY, assert_close, curve, outcome, script, train
from tests.support.releases import something_to_predict

from accelerate_template import set_seed

FEW = ["train.steps=6", "log.every=3", "eval.every=3", "train.precision=fp32"]
# The pretended device runs each operation through Python, so the fewer batches and tokens the better.
SMALL = {
    "image": ["eval.max_examples=20", "task.size=10"],
    "byol": ["eval.max_examples=20", "task.size=10", "task.probe_examples=4"],
    "lm": ["eval.batch_size=400", "model.depth=1"],
    "finetune": ["task.samples=1", "task.sample_length=3", "task.answer_length=3", "eval.batch_size=400"],
}


def on_device(*words, **options):
    return script("tests/support/pretend_gpu.py", *words, **options)


@pytest.mark.slow
@pytest.mark.parametrize("config", ["default", "image", "byol", "lm", "finetune", "sac", "flow", "dpo", "grpo", "ppo"])
def test_an_example_trains_resumes_exports_and_is_used_on_the_device(config, run, tmp_path):
    settings = [f"--config=configs/{config}.yaml", *getattr(stand_ins, config, stand_ins.default)(tmp_path), *FEW]
    settings += SMALL.get(config, [])
    for limit in ("0.001", "null"):
        result = on_device("train.py", *settings, f"run.dir={run}", f"run.time_limit={limit}").ok()
    assert "device      pretend" in result.out
    train(tmp_path / "cpu", *settings).ok()
    key = {"sac": "val/return", "ppo": "val/return", "grpo": "val/reward"}.get(config, "val/loss")
    assert curve(run, key) == pytest.approx(curve(tmp_path / "cpu", key), rel=5e-3)
    assert json.loads(on_device("eval.py", run).ok().out)[key] == pytest.approx(curve(run, key)[-1])
    if config in ("default", "image", "finetune"):
        on_device("predict.py", run, something_to_predict(config, tmp_path), "--output", tmp_path / "out.csv").ok()


@pytest.mark.slow
def test_a_resume_on_the_device_is_exact_and_a_step_reads_from_it_once(run, tmp_path):
    settings = ["train.py", TOY, "model.batch_norm=true", "train.micro_batch_size=20", "log.every=20", "eval.every=20"]
    on_device(*settings, "checkpoint.every=20", f"run.dir={run}", env={"READS_FILE": str(tmp_path / "reads")}).ok()
    assert set((tmp_path / "reads").read_text().split()[1:19]) == {"1"}
    for limit in ("0.001", "null"):
        on_device(*settings, f"run.dir={tmp_path / 'resumed'}", f"run.time_limit={limit}").ok()
    assert outcome(tmp_path / "resumed") == outcome(run)
    train(tmp_path / "cpu", *settings[1:]).ok()
    assert_close(run, tmp_path / "cpu", 1e-3)


@pytest.mark.parametrize(
    ("code", "fault"),
    [("torch.cat([ours, torch.ones(2)])", "both the CPU and pretend"), ("ours.double()", "no float64")],
)
def test_the_device_finds_a_planted_fault(code, fault, tmp_path):
    (tmp_path / "fault.py").write_text(f"import torch\nours = torch.ones(2).to('pretend') * 2\n{code}\n")
    assert fault in on_device(tmp_path / "fault.py").err


@pytest.mark.parametrize("size", [1, 2, 3, 4, 8])
def test_region_means_are_adaptive_pooling(size):
    x = torch.randn(2, 3, size, size + 1)
    torch.testing.assert_close(RegionMeans(3)(x), torch.nn.AdaptiveAvgPool2d(3)(x))


def test_deterministic_mode_on_cuda_leaves_only_repeatable_attention(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    kernels = torch.backends.cuda.flash_sdp_enabled, torch.backends.cuda.mem_efficient_sdp_enabled
    for deterministic in (True, False):
        set_seed(0, deterministic)
        assert [is_enabled() for is_enabled in kernels] == [not deterministic] * 2
