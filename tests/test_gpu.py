import pytest
import torch

from tests.launching import TOY, assert_close, command, curve, launcher, outcome, summary, train

pytestmark = pytest.mark.gpu


ON_GPU = {"env": {"ACCELERATE_USE_CPU": "false"}}


FP32 = ["train.precision=fp32", "train.tf32=false"]


@pytest.mark.parametrize("setting", ["train.precision=bf16", "train.precision=fp16", "train.compile=true"])
def test_it_learns_and_logs_its_peak_memory(setting, run):
    train(run, setting, **ON_GPU).ok()
    assert summary(run)["metrics"]["val/accuracy"] > 0.96 and curve(run, "memory/peak_gib")[-1] > 0


def test_a_deterministic_run_resumes_exactly(tmp_path):
    settings = [TOY, "train.deterministic=true", "model.dropout=0.2", "task.augment=true", "data.workers=2"]
    train(tmp_path / "unbroken", *settings, **ON_GPU).ok()
    for limit in ("0.001", "null"):
        train(tmp_path / "resumed", *settings, f"run.time_limit={limit}", **ON_GPU).ok()
    assert outcome(tmp_path / "resumed") == outcome(tmp_path / "unbroken")


def test_a_run_moves_from_the_gpu_to_the_cpu(tmp_path):
    train(tmp_path / "cpu", TOY, *FP32).ok()
    train(tmp_path / "moved", TOY, *FP32, "run.time_limit=0.001", **ON_GPU).ok()
    train(tmp_path / "moved", TOY, *FP32).ok()
    assert_close(tmp_path / "moved", tmp_path / "cpu", 1e-4)


@pytest.mark.parametrize("name", ["multi_gpu", "fsdp"])
def test_two_gpus_match_one(name, tmp_path):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    train(tmp_path / "one", TOY, *FP32, **ON_GPU).ok()
    command(*launcher(name, "--num_processes=2"), TOY, *FP32, f"run.dir={tmp_path / 'two'}").ok()
    assert_close(tmp_path / "two", tmp_path / "one", 1e-4)


def test_fsdp_in_bf16_stays_near_fp32(tmp_path):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    train(tmp_path / "one", TOY, *FP32, **ON_GPU).ok()
    command(*launcher("fsdp", "--num_processes=2"), TOY, "train.precision=bf16", f"run.dir={tmp_path / 'two'}").ok()
    assert curve(tmp_path / "two", "val/loss") == pytest.approx(curve(tmp_path / "one", "val/loss"), rel=0.1)


def test_a_language_model_samples_what_a_whole_pass_computes():
    from accelerate_template.chat.sampling_check import check_sampling

    is_right, found = check_sampling(torch.device("cuda"))
    assert is_right, found
