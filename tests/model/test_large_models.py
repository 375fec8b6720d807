import json
import os

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests import stand_ins
from tests.launching import assert_close, curve, train
from tests.support import large
from tests.support.chats import tiny_model
from tests.support.launches import FSDP, as_if_large, words

from accelerate_template import load_task
from accelerate_template.chat import models
from accelerate_template.model import large_models


@pytest.mark.slow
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
    found = as_if_large("eval.py", run, "--weights=best-ema", processes=processes).ok().json()
    assert found["val_ema/were_whole"] == 0 and found["val_ema/loss"] in map(pytest.approx, curve(run, "val_ema/loss"))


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


def waiting_weights(folder):
    with large_models.building_model(), large_models.Pager(2, torch.device("cpu")).watching(is_in_step=False):
        return dict(models.pretrained(str(folder)).named_parameters())


def test_only_the_files_of_the_index_go_into_shards(tmp_path):
    weights = load_file(tiny_model(tmp_path) / "model.safetensors")
    (tmp_path / "model.safetensors").rename(tmp_path / "part-a.safetensors")
    save_file({key: value + 1 for key, value in weights.items()}, tmp_path / "model-00001-of-00001.safetensors")
    index = {"metadata": {}, "weight_map": dict.fromkeys(weights, "part-a.safetensors")}
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps(index))
    torch.testing.assert_close(
        {name: weight.stored.read() for name, weight in waiting_weights(tmp_path).items()}, weights
    )


def test_weights_with_scales_beside_them_are_left_to_transformers(tmp_path):
    weights = load_file(file := tiny_model(tmp_path) / "model.safetensors")
    save_file(weights | {"model.layers.0.self_attn.rotary_emb.inv_freq": torch.ones(1)}, file, {"format": "pt"})
    assert all(weight.is_meta for weight in waiting_weights(tmp_path).values())
    save_file(weights | {"model.layers.0.mlp.up_proj.weight_scale_inv": torch.ones(1)}, file, {"format": "pt"})
    assert not any(weight.is_meta for weight in waiting_weights(tmp_path).values())
