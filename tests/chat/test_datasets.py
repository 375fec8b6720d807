"""No text of a row is dropped or invented without a word."""

import csv
import functools
import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.support.chats import chat, pair_shown, shown, task_for

from accelerate_template import UserError
from accelerate_template.chat.examples import marked


def call(name, **arguments):
    asked = {"role": "assistant", "content": "", "tool_calls": [{"function": {"name": name, "arguments": arguments}}]}
    return {"messages": [*chat("Go")["messages"], asked]}


@pytest.mark.parametrize(
    ("record", "more", "told"),
    [
        (
            {"system": "Be kind", "prompt": "a", "response": "b"},
            [],
            "from prompt, response. Not used: system (filled in 4",
        ),
        (
            {"instruction": "a", "input": "b", "output": "c"},
            ["task.prompt=instruction", "task.response=output"],
            "Not used: input",
        ),
        (chat("a", "b", system="Mine") | {"system": "Another"}, [], "from messages. Not used: system"),
        (chat("a", "b") | {"notes": "x"}, ["data.streaming=true"], "Not used: notes"),
    ],
)
def test_a_column_that_is_not_used_is_named_also_from_the_cache(record, more, told, tmp_path, capsys):
    for _ in range(2):
        task_for(tmp_path, *more, records=[record] * 4).dataset("train")
        assert told in capsys.readouterr().out


@pytest.mark.parametrize(
    ("style", "record", "told"),
    [
        ("reasoning", chat("a", "<think>Hm</think>b", "c", "<think>So</think>d"), None),
        (
            "qwen",
            {"messages": [{"role": "assistant", "content": "b", "reasoning_content": "Hm"}]},
            "in 3 turns of the assistant",
        ),
        ("mistral", chat("a", "b", "c", "d") | {"system": "Mind this"}, None),
        ("gemma", chat("  a\n", "<think>\nHm\n</think>\n\nb "), None),
    ],
)
def test_turns_that_the_template_changes_are_counted(style, record, told, tmp_path, capsys):
    if "reasoning_content" in record["messages"][0]:
        record = {"messages": chat("a")["messages"] + record["messages"]}
    task_for(tmp_path, style=style, records=[record] * 3).dataset("train")
    said = capsys.readouterr().out
    assert (told in said) if told else ("the chat template changes" not in said)


def test_the_same_rows_give_the_same_tokens_from_every_format(tmp_path):
    tools = [{"name": "route", "parameters": {"to": "text"}}], [{"name": "stock", "parameters": {"crate": "text"}}]
    records = [call("route", to="Pier") | {"tools": tools[0]}, call("stock", crate="B7") | {"tools": tools[1]}]
    pq.write_table(pa.Table.from_pylist(records), tmp_path / "chats.parquet")
    with (tmp_path / "chats.csv").open("w", newline="") as file:
        csv.writer(file).writerows([records[0], *(map(json.dumps, record.values()) for record in records)])
    found = set()
    for name in ("chats.jsonl", "chats.parquet", "chats.csv"):
        task = task_for(tmp_path, f"data.path={tmp_path / name}", f"data.val_path={tmp_path / name}", records=records)
        found.add("".join(text for example in task.dataset("train") for text in marked(example, task.tokenizer)))
    (text,) = found
    assert '<call>route{"to": "Pier"}' in text and "null" not in text


def test_a_null_that_was_written_in_json_stays(tmp_path):
    assert '{"to": null}' in shown(task_for(tmp_path), call("route", to=None))


@pytest.mark.parametrize("form", ["chat", "pair", "text"])
def test_only_what_is_near_the_kept_tokens_is_tokenised(form, tmp_path, monkeypatch):
    task, long = task_for(tmp_path, "task.max_length=64", style="llama"), "".join(map(str, range(30_000)))
    cells = {"chat": chat(long, long), "pair": {"prompt": long, "response": long}, "text": {"text": long}}[form]
    encode, lengths = type(task.tokenizer)._encode_plus, []
    monkeypatch.setattr(
        type(task.tokenizer),
        "_encode_plus",
        lambda self, text, **more: lengths.append(len(text)) or encode(self, text, **more),
    )
    near = shown(task, cells)
    assert max(lengths) < len(long) / 2
    task.encoder.reach = 10**9
    assert near == shown(task, cells) and max(lengths) >= len(long)


def test_a_run_of_the_first_release_warns_that_it_cuts_otherwise(tmp_path, capsys):
    task = task_for(tmp_path, "task.max_length=16")
    del task.assets["date"]
    task.dataset("train")
    assert "release 0.1, which cut long examples otherwise" in capsys.readouterr().err


def test_preferences_in_each_form_train_on_the_answers_alone(tmp_path):
    task = task_for(tmp_path, "task.max_length=48")

    pair = functools.partial(pair_shown, task)
    assert pair(prompt="a", chosen="b", rejected="c") == ["a[[b</s>]]", "a[[c</s>]]"]
    good, bad = chat("a", "b")["messages"], chat("a", "c")["messages"]
    expected = [f"<start>user\na<end>\n<start>assistant\n[[{answer}<end>]]\n" for answer in "bc"]
    assert pair(prompt=good[:1], chosen=good[1:], rejected=bad[1:]) == expected
    assert pair(prompt="a", chosen=good, rejected=bad) == pair(chosen=good, rejected=bad) == expected
    assert pair(prompt=json.dumps(good[:1]), chosen="b", rejected="c") == expected
    long, short = pair(prompt="0123456789" * 4, chosen="b" * 40, rejected="c")
    assert long.partition("[[")[0] == short.partition("[[")[0] == "012345" + "456789"
    with pytest.raises(UserError, match="line 1: rejected is missing"):
        pair(prompt="a", chosen="b", rejected=None)
