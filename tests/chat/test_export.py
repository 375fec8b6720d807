"""An export is what was trained, as transformers or peft alone opens it."""

import json

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import train as train_py
from tests.launching import command, curve, summary
from tests.support.chats import TEMPLATES, chat, loss_by_hand, settings_for, sums, write_lines

from accelerate_template import export_run, load_config
from accelerate_template.chat import export, models
from accelerate_template.errors import ExportError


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
    finetune(run, *with_a_new_template(tmp_path, "train.steps=60", "eval.every=60"))
    model, tokenizer = opened(run / "pretrained")
    prompt = tokenizer.apply_chat_template(chat("cd")["messages"], add_generation_prompt=True, return_tensors="pt")
    answer = model.generate(**prompt, max_new_tokens=20)[0, prompt["input_ids"].shape[1] :]
    assert tokenizer.decode(answer) == "CD<eot>"


@pytest.mark.slow
def test_what_would_not_stop_is_told_before_training(run, tmp_path, capsys):
    finetune(run, *with_a_new_template(tmp_path, "task.lora_rank=2", "train.steps=1"))
    assert "does not stop at <eot>" in capsys.readouterr().err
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
    export.save_whole_model(model, tmp_path / "base")
    finetune(run, *settings)
    with pytest.raises(ExportError, match="by nan"):
        export_run(run, tmp_path / "out", dtype="fp16")


@pytest.mark.slow
def test_a_merge_onto_a_full_disk_is_one_line(run, tmp_path):
    finetune(run, *settings_for(tmp_path, "task.lora_rank=2", "train.steps=1"))
    limited = ["bash", "-c", 'ulimit -f 60; exec python export.py "$@"', "-"]
    command(*limited, run, "task.lora_merge=true", "--output", tmp_path / "out").refused("cannot write", status=1)
    assert not (tmp_path / "out").exists() and json.loads((run / "pretrained/adapter_config.json").read_text())
