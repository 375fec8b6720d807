import csv
import json
import re
import shutil

import peft
import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer

from .chats import ARCHITECTURES, TEMPLATES, chat, sums, tiny_model, write_lines
from .launching import curve, outcome, script, start, summary, train
from accelerate_template import UserError, load_config, load_task
from accelerate_template.chat import losses
from accelerate_template.chat.examples import marked
from accelerate_template.readers.records import Record
from accelerate_template.task import build_task

FINETUNE = "--config=configs/finetune.yaml"
TALK = chat("Hi", "<think>Hm</think>Hello", "Hello", "<think>So</think>Bye", system="Be kind")
CALL = {"id": "1", "type": "function", "function": {"name": "add", "arguments": '{"a": 1}'}}


def settings_for(folder, *more, records=None, **model):
    data = write_lines(folder / "chats.jsonl", records or sums(40))
    base = [f"model.name={tiny_model(folder / 'base', **model)}", f"data.path={data}", "task.sample_length=4"]
    return [*base, "optim.lr=1e-2", "train.steps=8", "train.batch_size=6", "eval.every=4", "log.every=1", *more]


def task_for(folder, *more, **options):
    return build_task(load_config(["configs/finetune.yaml"], settings_for(folder, *more, **options)))


def shown(task, cells):
    return "".join(marked(task.encoder(Record("file", "line", 1, cells)), task.tokenizer))


def trained_parts(task, cells):
    return re.findall(r"(?s)\[\[(.*?)]]", shown(task, cells))


def loss_by_hand(model, tokenizer, records):
    """For templates that only ever add to their text, and end a turn with a mark and a newline."""
    total = count = 0
    for messages in (record["messages"] for record in records):
        tokens = tokenizer.apply_chat_template(messages)["input_ids"]
        labels = [-100] * len(tokens)
        for turn in [number for number, each in enumerate(messages) if each["role"] == "assistant"]:
            first = len(tokenizer.apply_chat_template(messages[:turn], add_generation_prompt=True)["input_ids"])
            last = len(tokenizer.apply_chat_template(messages[: turn + 1])["input_ids"]) - 1
            labels[first:last] = tokens[first:last]
        own = sum(label != -100 for label in labels)
        total, count = (
            total + own * model(torch.tensor([tokens]), labels=torch.tensor([labels])).loss.item(),
            count + own,
        )
    return total / count


@pytest.mark.parametrize(
    ("style", "parts"),
    [
        ("llama", ["<think>Hm</think>Hello<eot>", "<think>So</think>Bye<eot>"]),
        ("qwen", ["<think>Hm</think>Hello<end>", "<think>So</think>Bye<end>"]),
        ("reasoning", ["Hello<end>", "<think>So</think>Bye<end>"]),
        ("gemma", ["<think>Hm</think>Hello<end>", "<think>So</think>Bye<end>"]),
        ("mistral", [" <think>Hm</think>Hello</s>", " <think>So</think>Bye</s>"]),
        ("plain", [" <think>Hm</think>Hello\n\n", " <think>So</think>Bye\n\n"]),
    ],
)
def test_the_loss_covers_the_assistants_turns_and_their_end_marks(style, parts, tmp_path):
    task = task_for(tmp_path, style=style)
    assert trained_parts(task, TALK) == parts
    assert re.sub(r"\[\[|]]", "", shown(task, TALK)) == task.tokenizer.apply_chat_template(
        TALK["messages"], tokenize=False
    )


def test_tool_calls_are_learnt_and_their_results_are_not(tmp_path):
    turns = [{"role": "assistant", "content": None, "tool_calls": [CALL]}, {"role": "tool", "content": "2"}]
    cells = {"messages": [*chat("1 + 1?")["messages"], *turns, {"role": "assistant", "content": "Two"}]}
    task = task_for(tmp_path)
    assert trained_parts(task, cells) == ['<call>add{"a": 1}<end>', "Two<end>"]
    older = {"role": "assistant", "content": "", "function_call": CALL["function"]}
    assert trained_parts(task, {"messages": [cells["messages"][0], older]}) == ['<call>add{"a": 1}<end>']
    assert '"name": "add"' in shown(task, cells | {"tools": [{"function": {"name": "add"}}]})
    with pytest.raises(UserError, match="line 1: the chat template leaves tool calls out"):
        shown(task_for(tmp_path, style="gemma"), cells)


def test_other_forms_of_data(tmp_path):
    task, messages = task_for(tmp_path), chat("a", "b", "c", "d")["messages"]
    names = {"user": "human", "assistant": "gpt"}
    share_gpt = {"conversations": [{"from": names[each["role"]], "value": each["content"]} for each in messages]}
    assert (
        shown(task, share_gpt) == shown(task, {"Messages": json.dumps(messages)}) == shown(task, {"messages": messages})
    )
    assert trained_parts(task, {"prompt": messages[:3], "response": messages[3:]}) == ["d<end>"]
    assert shown(task, {"prompt": "007", "response": " 1.50"}) == "007[[ 1.50</s>]]"
    assert shown(task, {"text": "abc"}) == "a[[bc</s>]]"


def test_a_run_on_chats_asks_a_bare_prompt_as_a_user_would(tmp_path, capsys):
    def asked(task, cells):
        return task.tokenizer.decode(task.encoder.prompt(Record("file", "line", 1, cells)))

    task = task_for(tmp_path)
    assert asked(task, {"prompt": "Hi"}) == asked(task, {"text": "Hi\n"}) == asked(task, chat("Hi")) != "Hi"
    task = task_for(tmp_path, "data.val_fraction=0.01", records=[{"prompt": "a", "response": ""}] * 3)
    assert asked(task, {"prompt": "Hi"}) == "Hi"
    assert task.dataset("train") and "2 have an empty answer" in capsys.readouterr().out


def test_a_cut_leaves_the_prompt_half_and_predict_has_the_same_limits(tmp_path, monkeypatch):
    task = task_for(tmp_path, "task.max_length=16")
    assert shown(task, {"prompt": "0123456789", "response": "abcdefghijklmnopq"}) == "23456789[[abcdefgh]]"
    assert shown(task, {"prompt": "abcdefghijklmnopq", "response": "1"}) == "defghijklmnopq[[1</s>]]"
    for prompt, needed, tried in [(14, 2, [(14, 2)]), (2, 14, [(2, 14)]), (30, 8, [(15, 1), (14, 2), (8, 8)])]:
        calls = []

        def generate(prompts, room, calls=calls, needed=needed):
            calls.append((len(prompts[0]), room))
            return [[task.tokenizer.eos_token_id if room >= needed else 9]]

        monkeypatch.setattr(task, "generate", generate)
        task.answer([9] * prompt)
        assert calls == tried


@pytest.mark.parametrize(
    ("record", "cause"),
    [
        ({"messages": [{"role": "robot", "content": "a"}]}, "line 3, message 1: unknown role 'robot'"),
        ({"messages": [{"role": "user"}]}, "line 3, message 1: the content is missing"),
        ({"messages": "hello"}, "line 3: messages should be a list"),
        ({"messages": [{"role": "assistant", "tool_calls": [3]}]}, "line 3, message 1: tool_calls should be"),
        ({"question": "a"}, "line 3 has the columns question"),
        ({"prompt": "a", "response": None}, "line 3: response is missing"),
        ({"prompt": "a", "response": float("nan")}, "line 3: response is missing"),
        ({"messages": [{"role": "user", "content": float("nan")}]}, "line 3, message 1: the content is missing"),
        ({"prompt": "a", "response": ["b"]}, "line 3: response should be text"),
    ],
)
def test_a_bad_row_is_named(record, cause, tmp_path):
    with pytest.raises(UserError, match=f"chats.jsonl, {cause}"):
        task_for(tmp_path, records=[*sums(2), record]).dataset("train")


def test_a_missing_template_is_named_and_can_be_given(tmp_path):
    with pytest.raises(UserError, match="chats.jsonl, line 1: the model has no chat template"):
        task_for(tmp_path, style=None).dataset("train")
    (tmp_path / "mine.jinja").write_text(TEMPLATES["llama"])
    task = task_for(tmp_path, f"task.chat_template={tmp_path / 'mine.jinja'}", style=None)
    assert trained_parts(task, chat("a", "b")) == ["b<eot>"]


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_the_loss_and_gradients_are_those_of_the_plain_padded_forward(architecture, tmp_path, monkeypatch):
    monkeypatch.setattr(losses, "LOGITS_AT_ONCE", 1)  # so that there are several chunks
    task = task_for(tmp_path, architecture=architecture, records=[*sums(39), chat("no answer")])
    examples = [*task.dataset("train"), *task.dataset("val")]
    total, count = task(task.collate(examples))["loss"]
    ours = torch.autograd.grad(total / count, list(task.parameters()))

    def padded(rows, value):
        return torch.nn.utils.rnn.pad_sequence([torch.tensor(row).long() for row in rows], True, value)

    tokens, trained = padded([each.tokens for each in examples], 0), padded([each.trained for each in examples], -1)
    plain = task.model(tokens, attention_mask=(trained >= 0).long(), labels=tokens.where(trained > 0, -100)).loss
    assert count == (trained > 0).sum() > 256 and (total / count).item() == pytest.approx(plain.item(), rel=1e-5)
    torch.testing.assert_close(ours, torch.autograd.grad(plain, list(task.parameters())), atol=1e-6, rtol=1e-4)
    assert task.abilities == (architecture not in ("bloom", "mamba"), architecture not in ("gemma2", "granite"))


def test_next_to_no_padding_reaches_the_model(tmp_path):
    task, seen = task_for(tmp_path), []
    task(batch := task.collate(list(task.dataset("train"))))
    task.model.get_input_embeddings().register_forward_hook(lambda _, inputs, __: seen.append(inputs[0].numel()))
    task(batch)
    assert sum(batch["lengths"]) <= seen[0] < 1.1 * sum(batch["lengths"]) < 0.8 * 32 * max(batch["lengths"])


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
