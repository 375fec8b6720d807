"""Models that no process holds whole: at the start, in checkpoints, in the final files and in plans."""

import json
import os

import psutil
import pytest
import torch
import yaml
from safetensors.torch import load_file
from torch.profiler import ProfilerActivity, profile

from .. import stand_ins
from ..launching import TOY, assert_close, command, curve, outcome, script, start, summary, train, wait_until
from . import algorithms, large
from .test_habits import words
from accelerate_template import load_config, load_task
from accelerate_template.store.checkpoint import is_intact
from accelerate_template.task import build_task

FSDP = "distributed.fsdp=true"


def as_if_large(*argv, **options):
    return script("tests/system/as_if_large.py", *argv, **options)


@pytest.mark.parametrize(
    ("processes", "setting"), [(3, "seed=0"), (4, "distributed.replicas=2"), (2, "task.peeks=true")]
)
def test_a_fresh_model_built_in_parts_has_the_weights_of_one_process(processes, setting, run, tmp_path):
    settings = words(large.Crafted, "train.steps=4", setting, FSDP)
    train(tmp_path / "one", *settings).ok()
    for limit in ("0.001", "null"):
        result = as_if_large(
            "train.py", *settings, f"run.dir={run}", f"run.time_limit={limit}", processes=processes
        ).ok()
    assert ("holds them whole" in result.out) == ("peeks" in setting)
    assert set(curve(run, "val/were_whole")) == {0} and set(curve(tmp_path / "one", "val/were_whole")) == {1}
    for key in ("train/loss", "grad_norm", "val_ema/loss"):
        assert curve(run, key) == pytest.approx(curve(tmp_path / "one", key), rel=1e-6)
    is_tied, total = (run / "export.txt").read_text().split()
    assert is_tied == "True" and float(total) == load_task(run).model[1].weight.sum().item()
    found = json.loads(as_if_large("eval.py", run, "--weights=best-ema", processes=processes).ok().out)
    assert found["val_ema/were_whole"] == 0 and found["val_ema/loss"] in map(pytest.approx, curve(run, "val_ema/loss"))


@pytest.mark.skipif(torch.__version__ < "2.13", reason="find_unused_parameters needs torch 2.13")
def test_processes_may_use_different_parameters(run, tmp_path):
    settings = words(large.Routed, "train.batch_size=12", "distributed.find_unused_parameters=true", FSDP)
    train(tmp_path / "one", *settings).ok()
    train(run, *settings, processes=2).ok()
    assert curve(run) == pytest.approx(curve(tmp_path / "one"), rel=1e-6)


@pytest.mark.slow
def test_a_pretrained_model_goes_from_its_files_into_shards_and_out_again(run, tmp_path):
    from transformers import AutoModelForCausalLM, LlamaConfig, LlamaForCausalLM

    settings = ["--config=configs/finetune.yaml", *stand_ins.finetune(tmp_path), "train.steps=3", "log.every=1", FSDP]
    llama = LlamaConfig(
        vocab_size=257, hidden_size=32, intermediate_size=50, num_hidden_layers=2, num_attention_heads=2
    )
    os.remove(tmp_path / "tiny" / "model.safetensors")
    LlamaForCausalLM(llama).bfloat16().save_pretrained(tmp_path / "tiny", max_shard_size="20KB")
    train(tmp_path / "one", *settings).ok()
    for limit in ("0.001", "null"):
        as_if_large("train.py", *settings, f"run.dir={run}", f"run.time_limit={limit}", processes=3).ok()
    assert_close(run, tmp_path / "one", 1e-4)  # so the rotary table, which no file holds, is right too
    exported = AutoModelForCausalLM.from_pretrained(run / "pretrained").state_dict()
    torch.testing.assert_close(dict(exported), load_file(run / "model.safetensors"), rtol=0, atol=0)


def test_two_by_two_hsdp_gives_the_losses_norms_and_ema_of_one_process(run, tmp_path):
    train(tmp_path / "one", TOY, "train.steps=20").ok()
    for limit in ("0.001", "null"):
        train(run, TOY, "train.steps=20", FSDP, "distributed.replicas=2", f"run.time_limit={limit}", processes=4).ok()
    assert_close(run, tmp_path / "one")
    assert len(list(run.glob("checkpoints/step-20/*.safetensors"))) == 2
    train(tmp_path / "three", TOY, FSDP, "distributed.replicas=2", processes=3).refused("distributed.replicas")


@pytest.mark.parametrize("task", [algorithms.SingleGAN, large.SingleUnfreezing])
def test_phases_and_unfreezing_work_under_the_bf16_policy(task, run, tmp_path):
    train(tmp_path / "plain", *words(task)).ok()
    train(run, *words(task, FSDP, "train.precision=bf16", "train.micro_batch_size=4"), processes=2).ok()
    assert curve(run, "val/loss") == pytest.approx(curve(tmp_path / "plain", "val/loss"), rel=0.05)
    first, last = build_task(load_config([run / "config.yaml"])).state_dict(), load_task(run).state_dict()
    assert all((first[key] != last[key]).any() for key in first)
    assert {each.dtype for each in load_file(run / "model.safetensors").values()} == {torch.float32}
    assert task is algorithms.SingleGAN or set(curve(run, "train/bytes")) == {2}


def test_a_run_goes_from_three_shards_to_two_to_none_and_survives_a_lost_one(run, tmp_path):
    settings = [TOY, "checkpoint.best_metric=null"]
    train(tmp_path / "unbroken", *settings).ok()
    train(run, *settings, FSDP, processes=3, env={"TROUBLE": "exception"})
    sizes = [file.stat().st_size for file in sorted(run.glob("checkpoints/step-20/tensors-*"))]
    assert (
        len(sizes) == 2
        and max(sizes) < (tmp_path / "unbroken/checkpoints/step-40/tensors.safetensors").stat().st_size * 0.7
    )
    (run / "checkpoints" / "step-20" / "tensors-1.safetensors").unlink()
    result = train(run, *settings, FSDP, "run.time_limit=0.001", processes=2).ok()
    assert "step-20 is damaged" in result.err and summary(run)["step"] == 11
    train(run, *settings).ok()
    assert_close(run, tmp_path / "unbroken")


def test_a_checkpoint_that_is_latest_and_best_is_written_once(run):
    train(run, TOY, "train.steps=10", FSDP, processes=2).ok()
    assert all(file.samefile(run / "best/step-10" / file.name) for file in run.glob("checkpoints/step-10/*"))
    assert command("sha256sum", "-c", "SHA256SUMS", cwd=run / "best/step-10").ok().out.count("OK") == 3


@pytest.mark.skipif(not hasattr(psutil.Process, "rlimit"), reason="needs Linux")
def test_one_processs_disk_error_ends_all_with_its_cause(run):
    settings = [TOY, FSDP, "model.width=128", "task.step_seconds=0.02"]
    job = start(run, *settings, processes=2).reach(run, 12)
    wait_until((run / "checkpoints" / "step-10").exists)
    psutil.Process(job.ranks[1].pid).rlimit(psutil.RLIMIT_FSIZE, (50_000, 50_000))
    job.wait(60).refused("cannot write", "File too large", status=1)
    assert summary(run)["status"] == "failed" and all(map(is_intact, run.glob("*/step-*")))
    assert "continuing from step" in train(run, *settings, processes=2).ok().out
    assert outcome(run) and not list(run.rglob(".partial-*"))


@pytest.mark.slow
@pytest.mark.parametrize("rank", ["0", "1"])
def test_no_save_trips_the_timeout_however_slow_the_disk(rank, run):
    settings = [TOY, FSDP, "train.steps=2", "checkpoint.every=1", "ema.decay=null", "distributed.timeout=5"]
    as_if_large("train.py", *settings, f"run.dir={run}", processes=2, env={"SLOW_RANK": rank}).ok()
    assert summary(run)["status"] == "finished" and summary(run)["wall_seconds"] > 14


def test_a_process_does_not_touch_a_checkpoint_after_it_has_reported_its_shard(run):
    as_if_large("train.py", TOY, FSDP, "train.steps=1", f"run.dir={run}", processes=2, env={"LATE_RANK": "1"}).ok()
    assert is_intact(run / "checkpoints" / "step-1")


@pytest.mark.parametrize(
    ("variables", "told"),
    [
        ({"ACCELERATE_USE_DEEPSPEED": "true"}, "DEEPSPEED, which this loop cannot obey; for ZeRO 3, use FSDP 2"),
        ({"FSDP_VERSION": "1"}, "fsdp_version: 1"),
        ({"FSDP_VERSION": "2", "FSDP_OFFLOAD_PARAMS": "true"}, "fsdp_offload_params: true"),
        ({"PARALLELISM_CONFIG_TP_SIZE": "2"}, "parallelism_config_tp_size: 2"),
        ({"FSDP_VERSION": "2", "FSDP_TRANSFORMER_CLS_TO_WRAP": "Layer"}, "the model has no Layer"),
    ],
)
def test_a_key_of_accelerates_config_that_is_not_obeyed_is_refused(variables, told, run):
    train(run, TOY, processes=2, env=variables).refused(told)
    assert not run.exists()


@pytest.mark.slow
def test_a_config_as_accelerate_writes_it_is_obeyed(run, tmp_path):
    fsdp = {"version": 2, "activation_checkpointing": True, "auto_wrap_policy": "TRANSFORMER_BASED_WRAP"}
    fsdp |= {"transformer_layer_cls_to_wrap": "LayerNorm", "cpu_ram_efficient_loading": True, "offload_params": False}
    fsdp |= {"reshard_after_forward": False, "state_dict_type": "SHARDED_STATE_DICT"}
    parallelism = {"dp_replicate_size": 2, "dp_shard_size": 1, "tp_size": 1, "cp_size": 1}
    config = {"compute_environment": "LOCAL_MACHINE", "distributed_type": "FSDP", "num_processes": 2, "debug": False}
    config |= {"main_process_port": 0, "mixed_precision": "no", "downcast_bf16": "no", "enable_cpu_affinity": False}
    config["fsdp_config"] = {f"fsdp_{key}": value for key, value in fsdp.items()}
    config["parallelism_config"] = {f"parallelism_config_{key}": value for key, value in parallelism.items()}
    (tmp_path / "accelerate.yaml").write_text(yaml.dump(config))
    launch = ["accelerate", "launch", "--config_file", tmp_path / "accelerate.yaml", "train.py"]
    command(
        *launch, TOY, "task._target_=tests.system.large.Units", f"run.dir={run}", env={"CUDA_VISIBLE_DEVICES": ""}
    ).ok()
    assert (run / "units.txt").read_text() == "FSDPUnits FSDPLayerNorm FSDPLayerNorm (2, 1)"
    train(tmp_path / "one", TOY).ok()
    assert_close(run, tmp_path / "one")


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
