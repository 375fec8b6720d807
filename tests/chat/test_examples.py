import json
import re

import pytest

from tests.support.chats import TEMPLATES, chat, shown, sums, task_for

from accelerate_template import UserError
from accelerate_template.readers.records import Record

TALK = chat("Hi", "<think>Hm</think>Hello", "Hello", "<think>So</think>Bye", system="Be kind")


CALL = {"id": "1", "type": "function", "function": {"name": "add", "arguments": '{"a": 1}'}}


def trained_parts(task, cells):
    return re.findall(r"(?s)\[\[(.*?)]]", shown(task, cells))


@pytest.mark.parametrize(
    ("style", "parts"),
    [
        ("llama", ["<think>Hm</think>Hello<eot>", "<think>So</think>Bye<eot>"]),
        ("qwen", ["<think>Hm</think>Hello<end>", "<think>So</think>Bye<end>"]),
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
        ({"prompt": "a", "response": ["b"]}, "line 3: response should be a list of messages"),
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
