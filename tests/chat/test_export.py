"""An export is what was trained, as transformers or peft alone opens it."""

import json

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoModelForSeq2SeqLM, AutoTokenizer

import train as train_py
from tests.launching import command, curve, summary
from tests.support.chats import FINETUNE, SPECIAL, TEMPLATES, chat, loss_by_hand, settings_for, sums, write_lines
from tests.support.launches import FSDP, as_if_large, train_here

from accelerate_template import export_run, get_param_count, load_config, load_task
from accelerate_template.chat import export, models
from accelerate_template.errors import ExportError
from accelerate_template.model.exports import save_whole_model


def finetune(run, *settings):
    return train_py.train(load_config(["configs/finetune.yaml"], [*settings, "task.samples=0", f"run.dir={run}"]))


def opened(folder):
    return AutoModelForCausalLM.from_pretrained(folder), AutoTokenizer.from_pretrained(folder)


def with_a_new_template(tmp_path, *more):
    (tmp_path / "mine.jinja").write_text(TEMPLATES["llama"])
    records = [chat(word, word.upper()) for word in ["ab", "cd", "ef"] * 8]
    return settings_for(tmp_path, f"task.chat_template={tmp_path / 'mine.jinja'}", *more, records=records, style=None)


@pytest.mark.slow
def test_a_model_that_learnt_a_new_end_mark_stops_at_it(run, tmp_path):
    finetune(
        run,
        *with_a_new_template(tmp_path, "train.steps=60", "eval.every=60", f"data.val_path={tmp_path / 'chats.jsonl'}"),
    )
    model, tokenizer = opened(run / "pretrained")
    prompt = tokenizer.apply_chat_template(chat("cd")["messages"], add_generation_prompt=True, return_tensors="pt")
    answer = model.generate(**prompt, max_new_tokens=20)[0, prompt["input_ids"].shape[1] :]
    assert tokenizer.decode(answer) == "CD<eot>"


@pytest.mark.slow
def test_what_would_not_stop_is_told_before_training(run, tmp_path, capsys):
    finetune(run, *with_a_new_template(tmp_path, "task.lora_rank=2", "task.lora_merge=false", "train.steps=1"))
    assert "or it will not stop" in capsys.readouterr().err
    finetune(tmp_path / "plain", *settings_for(tmp_path, "train.steps=1", style="plain"))
    assert "ends a turn with no special token" in capsys.readouterr().err


@pytest.mark.slow
@pytest.mark.parametrize("targets", ["q_proj,v_proj,lm_head", "embed_tokens"])
def test_adapters_on_tied_embeddings_merge_into_the_trained_model(targets, run, tmp_path):
    val = write_lines(tmp_path / "val.jsonl", sums(45)[40:])
    lora = ["task.lora_rank=2", f"task.lora_targets=[{targets}]", "task.lora_merge=true", f"data.val_path={val}"]
    finetune(run, *settings_for(tmp_path, *lora, architecture="qwen3"))
    assert loss_by_hand(*opened(run / "pretrained"), sums(45)[40:]) == pytest.approx(
        curve(run, "val/loss")[-1], rel=1e-4
    )


@pytest.mark.slow
def test_a_later_export_leaves_nothing_of_the_earlier_one(run, tmp_path):
    val = write_lines(tmp_path / "val.jsonl", sums(45)[40:])
    settings = settings_for(tmp_path, "task.lora_rank=2", f"data.val_path={val}")
    finetune(run, *settings)
    finetune(run, *settings, "train.steps=12", "task.lora_merge=true", "run.allow_changes=true")
    assert not list(run.glob("pretrained/adapter*"))
    assert loss_by_hand(*opened(run / "pretrained"), sums(45)[40:]) == pytest.approx(
        curve(run, "val/loss")[-1], rel=1e-4
    )


def test_an_export_that_differs_is_dropped_and_the_run_is_finished(run, tmp_path, monkeypatch):
    monkeypatch.setattr(models, "merged", lambda model, base: base)  # as if peft had lost the adapters
    with pytest.raises(ExportError, match="logits differ from the trained model's"):
        finetune(run, *settings_for(tmp_path, "task.lora_rank=2", "task.lora_merge=true"))
    assert summary(run)["status"] == "finished" and (run / "model.safetensors").exists()
    assert not [*run.glob("pretrained"), *run.glob(".partial*")]
    with pytest.raises(ExportError):
        export_run(run, tmp_path / "out")
    assert not (tmp_path / "out").exists()
    export_run(run, tmp_path / "out", overrides=["task.lora_merge=false"])


def test_an_export_that_would_not_stop_is_dropped(run, tmp_path, monkeypatch):
    monkeypatch.setattr(export, "save_generation_config", lambda *_: None)
    with pytest.raises(ExportError, match="would not stop at <eot>"):
        finetune(run, *with_a_new_template(tmp_path, "train.steps=1"))


def test_activations_that_overflow_fp16_are_found(run, tmp_path):
    settings = settings_for(tmp_path, "train.steps=1")
    model = AutoModelForCausalLM.from_pretrained(tmp_path / "base")
    with torch.no_grad():
        for weight in model.model.layers[0].mlp.parameters():
            weight *= 1e4
    save_whole_model(model, tmp_path / "base")
    finetune(run, *settings)
    with pytest.raises(ExportError, match="by nan"):
        export_run(run, tmp_path / "out", dtype="fp16")


@pytest.mark.slow
def test_a_merge_onto_a_full_disk_is_one_line(run, tmp_path):
    finetune(run, *settings_for(tmp_path, "task.lora_rank=2", "train.steps=1"))
    limited = ["bash", "-c", 'ulimit -f 60; exec python export.py "$@"', "-"]
    command(*limited, run, "task.lora_merge=true", "--output", tmp_path / "out").refused("cannot write", status=1)
    assert not (tmp_path / "out").exists() and json.loads((run / "pretrained/adapter_config.json").read_text())


@pytest.mark.slow
def test_an_export_in_bf16_keeps_in_fp32_what_transformers_does(run, tmp_path):
    moe = {"moe_intermediate_size": 8, "n_routed_experts": 4, "num_experts_per_tok": 2, "first_k_dense_replace": 1}
    settings = settings_for(tmp_path, "train.steps=1", "task.samples=0", architecture="glm4_moe", head_dim=8, **moe)
    train_here(run, *settings, files=["configs/finetune.yaml"])
    export_run(run, tmp_path / "out", dtype="bf16")
    theirs = AutoModelForCausalLM.from_pretrained(run / "pretrained", dtype=torch.bfloat16)
    theirs.save_pretrained(tmp_path / "theirs")
    ours, expected = (load_file(tmp_path / name / "model.safetensors") for name in ("out/pretrained", "theirs"))
    torch.testing.assert_close(ours, expected, rtol=0, atol=0)
    assert {tensor.dtype for tensor in ours.values()} == {torch.float32, torch.bfloat16}


@pytest.mark.slow
def test_lora_with_a_new_end_mark_is_merged_so_that_it_stops(run, tmp_path, capsys):
    train_here(
        run,
        *settings_for(tmp_path, "task.lora_rank=2", "train.steps=1", style="llama"),
        files=["configs/finetune.yaml"],
    )
    stops = AutoModelForCausalLM.from_pretrained(run / "pretrained").generation_config.eos_token_id
    assert not (run / "pretrained/adapter_config.json").exists() and SPECIAL.index("<eot>") in stops
    assert "warning" not in capsys.readouterr().err


@pytest.mark.slow
def test_a_tasks_own_model_of_transformers_is_exported_for_it_also_through_a_link(run, tmp_path):
    train_here(run, "task._target_=tests.support.awkward.AroundT5", "data.path=null", "train.steps=2")
    (tmp_path / "empty").mkdir()
    (tmp_path / "link").symlink_to(tmp_path / "empty")
    export_run(run, tmp_path / "link")
    trained = load_task(run).model
    for folder in (run / "pretrained", tmp_path / "empty/pretrained"):
        torch.testing.assert_close(AutoModelForSeq2SeqLM.from_pretrained(folder).state_dict(), trained.state_dict())
        assert (folder / "model.safetensors").stat().st_size < 1.1 * 4 * get_param_count(trained)


@pytest.mark.slow
@pytest.mark.parametrize("more", [[], ["task.lora_rank=2"], ["task.lora_rank=2", "task.lora_merge=true"]])
def test_a_large_models_export_is_checked_from_its_file(more, run, tmp_path):
    words = ["train.py", FINETUNE, *settings_for(tmp_path, "train.steps=1", "task.samples=0", *more), FSDP]
    told = as_if_large(*words, f"run.dir={run}", processes=2, env={"SPOIL_EXPORT": "1"})
    assert "the export is dropped" in told.err and not (run / "pretrained").exists()
    as_if_large(*words, f"run.dir={tmp_path / 'sound'}", processes=2).ok()
    assert (tmp_path / "sound/pretrained").exists()
