import csv
import json
import shutil

import peft
import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.launching import curve, outcome, script, start, summary, train
from tests.support.chats import (
    FINETUNE,
    chat,
    loss_by_hand,
    settings_for,
    shown,
    sums,
    task_for,
    tiny_model,
    write_lines,
)

from accelerate_template import load_task
from accelerate_template.readers.records import Record


def test_a_prompt_gives_way_to_its_answer_and_in_predict_only_if_it_must(tmp_path, monkeypatch):
    task = task_for(tmp_path, "task.max_length=16", records=[{"prompt": "a", "response": "b"}])
    assert shown(task, {"prompt": "0123456789", "response": "abcdefghijklmnopq"}) == "0189[[abcdefghijkl]]"
    assert shown(task, {"prompt": "abcdefghijklmnopq", "response": "1"}) == "abcdefgklmnopq[[1</s>]]"
    for prompt, needed, tried in [(14, 2, [(14, 2)]), (2, 14, [(2, 14)]), (30, 8, [(15, 1), (14, 2), (8, 8)])]:
        calls = []

        def generate(prompts, room, calls=calls, needed=needed):
            calls.append((len(prompts[0]), room))
            return [[task.tokenizer.eos_token_id if room >= needed else 9]]

        monkeypatch.setattr(task, "generate", generate)
        task.answer(Record("file", "line", 1, {"prompt": "q" * prompt}))
        assert calls == tried


@pytest.mark.slow
def test_a_lora_run_is_small_exact_and_opens_in_peft_alone(run, tmp_path):
    val = write_lines(tmp_path / "val.jsonl", sums(45)[40:])
    more = ["task.lora_rank=2", f"data.val_path={val}", "ema.decay=0.9", "checkpoint.every=3", "train.steps=40"]
    settings = [FINETUNE, *settings_for(tmp_path, *more, "eval.every=20", hidden_size=256, intermediate_size=1024)]
    said = train(run, *settings).ok().out
    assert "[[1<end>]]" in said and "0 examples were cut" in said and "val/samples" in said and "frozen" in said
    start(tmp_path / "killed", *settings).reach(tmp_path / "killed", 10).kill()
    train(tmp_path / "killed", *settings).ok()
    assert outcome(tmp_path / "killed") == outcome(run)

    adapter = run / "pretrained" / "adapter_model.safetensors"
    assert len(load_file(adapter)) == 2 * 7 * 2 and summary(run)["params"] == sum(
        map(torch.numel, load_file(adapter).values())
    )
    assert load_file(run / "ema.safetensors").keys() == load_file(run / "model.safetensors").keys()
    assert max(file.stat().st_size for file in run.rglob("*.safetensors")) < 5 * adapter.stat().st_size
    tokenizer, tuned = (
        AutoTokenizer.from_pretrained(run / "pretrained"),
        peft.AutoPeftModelForCausalLM.from_pretrained(run / "pretrained"),
    )
    assert loss_by_hand(tuned, tokenizer, sums(45)[40:]) == pytest.approx(curve(run, "val/loss")[-1], rel=1e-5)

    script("export.py", run, "task.lora_merge=true", "--weights=ema", "--output", tmp_path / "merged").ok()
    merged = AutoModelForCausalLM.from_pretrained(tmp_path / "merged" / "pretrained")
    assert loss_by_hand(merged, tokenizer, sums(45)[40:]) == pytest.approx(curve(run, "val_ema/loss")[-1], rel=1e-4)

    shutil.move(tmp_path / "base", tmp_path / "moved")
    script("eval.py", run, f"model.name={tmp_path / 'moved'}").ok()
    tiny_model(tmp_path / "base", seed=1, hidden_size=256, intermediate_size=1024)
    script("eval.py", run).refused("frozen pretrained weights have changed")
    train(run, *settings, "train.steps=41", "run.allow_changes=true").ok()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("more", "tolerance"),
    [([], 1e-4), (["model.dtype=bfloat16"], 2e-2), (["model.dtype=bfloat16", "train.precision=bf16"], 2e-2)],
    ids=["fp32", "bf16-base", "bf16-policy"],
)
def test_lora_is_the_same_on_any_layout(more, tolerance, run, tmp_path):
    settings = [FINETUNE, *settings_for(tmp_path, "task.lora_rank=2", *more)]
    train(run, *settings).ok()
    assert {each.dtype for each in load_file(run / "model.safetensors").values()} == {torch.float32}
    for name, layout in [("ddp", "train.micro_batch_size=2"), ("fsdp", "distributed.fsdp=true")][bool(more) :]:
        for limit in ("0.001", "null"):
            train(tmp_path / name, *settings, layout, f"run.time_limit={limit}", processes=2).ok()
        for key in ("train/loss", "val/loss"):
            assert curve(tmp_path / name, key) == pytest.approx(curve(run, key), rel=tolerance)
    samples = [(each / "media/val/samples/step-8.txt").read_text() for each in (run, tmp_path / "fsdp")]
    assert samples[0].count("[[") == 3 and (more or samples[0] == samples[1])
    assert load_task(tmp_path / "fsdp").model.base_model.model.lm_head.weight.element_size() == (2 if more else 4)


@pytest.mark.slow
def test_the_export_is_faithful_and_predict_takes_chats(run, tmp_path):
    records = [chat(word, word.upper()) for word in ["ab", "cd", "ef"] * 8]
    more = ["model.attn_implementation=eager", "train.steps=80", "eval.every=80", "data.streaming=true"]
    train(run, FINETUNE, *settings_for(tmp_path, *more, records=records)).ok()
    script("export.py", run, "--dtype=bf16", "--weights=best", "--output", tmp_path / "half").ok()
    base = AutoTokenizer.from_pretrained(tmp_path / "base")
    for folder, dtype in [(run / "pretrained", torch.float32), (tmp_path / "half" / "pretrained", torch.bfloat16)]:
        model, tokenizer = AutoModelForCausalLM.from_pretrained(folder), AutoTokenizer.from_pretrained(folder)
        assert (model.dtype, model.generation_config.eos_token_id, model.generation_config.temperature) == (
            dtype,
            [0, 6],
            0.6,
        )
        assert (tokenizer.chat_template, tokenizer.all_special_tokens) == (base.chat_template, base.all_special_tokens)
    assert load_task(run).model.config._attn_implementation == "eager"

    asked = write_lines(tmp_path / "asked.jsonl", [chat("cd"), chat("ab", "wrong")])
    script("predict.py", run, asked, "--output", tmp_path / "out.csv").ok()
    found = list(csv.DictReader((tmp_path / "out.csv").open()))
    assert [row["prediction"] for row in found] == ["CD", "AB"]
    assert json.loads(found[0]["messages"]) == chat("cd")["messages"]


@pytest.mark.slow
def test_in_fp16_few_steps_are_skipped_with_a_note_and_predict_has_autocast(run, tmp_path):
    records = [chat("a", "b" * 300)] * 20
    settings = settings_for(tmp_path, "train.precision=fp16", "train.steps=14", "task.samples=0", records=records)
    assert train(run, FINETUNE, *settings).ok().out.count("overflowed fp16") == 1
    assert 1 <= curve(run, "grad_norm").count(None) <= 2

    task, dtypes = load_task(run), []
    task.run_link.half = torch.float16  # as predict.py sets it
    task.model.lm_head.register_forward_hook(lambda _, __, logits: dtypes.append(logits.dtype))
    task.generate([[9]], 1)
    assert dtypes == [torch.float16]
