import os

import psutil
import pytest
import torch
import yaml

from template import utils
from tests.launching import TOY, assert_close, command, script, train
from tests.support.launches import program

from accelerate_template import UserError
from accelerate_template.distributed import devices

ANY_DEVICE = {"ACCELERATE_USE_CPU": "false", "CUDA_VISIBLE_DEVICES": None}


PRETEND = """
import os, runpy, types, torch
if os.environ.get("RANK", "0") in {ranks!r}:
    torch.cuda.is_available, torch.cuda.device_count = lambda: True, lambda: 1
    torch.cuda.is_bf16_supported = lambda **_: True
    torch.cuda.get_arch_list, torch.cuda.get_device_capability = lambda: ["sm_75", "sm_120"], lambda _: {card}
    torch.cuda.get_device_properties = lambda index: types.SimpleNamespace(uuid=index)
runpy.run_path("train.py", run_name="__main__")
"""


@pytest.mark.parametrize(
    ("cuda", "native", "expected"),
    [(False, False, torch.float32), (True, False, torch.float16), (True, True, torch.bfloat16)],
)
def test_dtype_is_decided_when_asked(cuda, native, expected, monkeypatch):
    monkeypatch.delenv("ACCELERATE_USE_CPU")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: cuda)
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda including_emulation=True: native or including_emulation)
    assert utils.default_dtype() == expected


def test_a_parent_of_another_user_is_no_obstacle(monkeypatch):
    def denied(process):
        raise psutil.AccessDenied(process.pid)

    monkeypatch.setattr(psutil.Process, "environ", denied)
    monkeypatch.setenv("MASTER_PORT", "1")
    assert utils.init_distributed().num_processes == 1


def test_a_gpu_that_torch_cannot_use_is_refused_unless_the_cpu_is_asked_for(run, tmp_path):
    if torch.cuda.device_count():
        pytest.skip("torch can use this machine's GPU")
    program(tmp_path, "nvidia-smi", "#!/bin/sh\necho 'GPU 0: Tesla V100 (UUID: GPU-1)'")
    env = ANY_DEVICE | {"PATH": f"{tmp_path}:{os.environ['PATH']}"}
    train(run, TOY, env=env, processes=2).refused("make torch BUILD=cu126", "ACCELERATE_USE_CPU=true")
    assert not run.exists()
    for asked in ({"ACCELERATE_USE_CPU": "true"}, {"CUDA_VISIBLE_DEVICES": ""}):
        train(run, TOY, env=env | asked).ok()


@pytest.mark.parametrize(
    ("ranks", "card", "words"),
    [
        ("01", (7, 0), ["capability is 7.0", "BUILD=cu126"]),
        ("01", (9, 0), ["2 processes", "share a GPU", "--num_processes 1"]),
        ("0", (9, 0), ["rank 0", "a GPU in bf16", "rank 1", "the CPU"]),
    ],
)
def test_devices_that_cannot_work_are_refused_before_the_group_is_made(ranks, card, words, tmp_path):
    pretended = program(tmp_path, "pretended.py", PRETEND.format(ranks=ranks, card=card))
    script(pretended, TOY, f"run.dir={tmp_path / 'run'}", processes=2, env=ANY_DEVICE).refused(*words)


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
        *launch, TOY, "task._target_=tests.support.large.Units", f"run.dir={run}", env={"CUDA_VISIBLE_DEVICES": ""}
    ).ok()
    assert (run / "units.txt").read_text() == "FSDPUnits FSDPLayerNorm FSDPLayerNorm (2, 1)"
    train(tmp_path / "one", TOY).ok()
    assert_close(run, tmp_path / "one")


def test_gpus_that_stand_idle_are_counted(monkeypatch, capsys):
    for cards in (1, 8):
        monkeypatch.setattr(torch.cuda, "device_count", lambda cards=cards: cards)
        devices.warn_of_idle_gpus(torch.device("cuda"))
    (told,) = capsys.readouterr().err.splitlines()
    assert "7 of the 8 GPUs" in told and "--ntasks-per-node=8" in told


def test_a_card_that_is_too_new_for_the_build_is_refused(monkeypatch):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES")
    answers = {
        "is_available": True,
        "device_count": 1,
        "get_arch_list": ["sm_80", "sm_90"],
        "get_device_capability": (12, 0),
    }
    for name, answer in answers.items():
        monkeypatch.setattr(torch.cuda, name, lambda *_, answer=answer: answer)
    with pytest.raises(UserError, match="capability is 12.0, and this build ends at 9.0"):
        devices.require_usable_gpus()
    monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: ["sm_90", "compute_90"])
    devices.require_usable_gpus()
