"""The messages of a record, in the form that chat templates take."""

import ast
import json
import re
from contextlib import suppress
from typing import Any

from ..errors import UserError
from ..readers.cache import remark
from ..readers.records import ArrowRecord, Record

ROLES = {role: role for role in ("system", "developer", "user", "assistant", "tool")}
ROLES |= {"human": "user", "gpt": "assistant", "model": "assistant", "observation": "tool", "ipython": "tool"}
ROLES |= {"function": "tool", "function_call": "assistant"}
PYTHON_TURNS = re.compile(rf"(?s)\[?\{{(?='\w+': ).*?'(role|from)': '({'|'.join(ROLES)})'")  # from pandas' to_csv
Message = dict[str, Any]


def read_messages(record: Record, column: str) -> list[Message]:
    """From `role` and `content`, or from ShareGPT's `from` and `value`. A CSV file has them as JSON, or as Python."""
    turns = _nested(record, column)
    turns = [turns] if isinstance(turns, dict) else turns
    if not (isinstance(turns, list) and turns and all(isinstance(turn, dict) for turn in turns)):
        advice = ". This text cannot be read as one: save the data as JSON Lines" if holds_turns(turns) else ""
        problem = f"{column} should be a list of messages, each with a role and a content"
        raise UserError(f"{record.where}: {problem}{advice if isinstance(turns, str) else ''}")
    return [_message(turn, f"{record.where}, message {number}") for number, turn in enumerate(turns, 1)]


def holds_turns(cell: object, only_json: bool = False) -> bool:
    """Tells whether a cell is a list or one turn, or from a CSV file the text of a chat."""
    if not isinstance(cell, str):
        return isinstance(cell, list | dict)
    if not only_json and PYTHON_TURNS.match(cell):
        return True
    turns = _from_json(cell) if cell.startswith("[") else None
    is_objects = isinstance(turns, list) and all(isinstance(turn, dict) for turn in turns)
    return bool(is_objects and turns and all({"role", "from"} & turn.keys() for turn in turns))


def read_tools(record: Record) -> list[Any] | None:
    if not isinstance(tools := _nested(record, "tools") or None, list | None):
        raise UserError(f"{record.where}: tools should be a list")
    return tools


def _nested(record: Record, column: str) -> Any:
    def without_nulls(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: without_nulls(item) for key, item in value.items() if item is not None}
        return list(map(without_nulls, value)) if isinstance(value, list) else value

    if isinstance(cell := record.get(column), str) and cell.startswith(("[{'", "{'")):
        with suppress(ValueError, TypeError, SyntaxError, MemoryError, RecursionError):
            return ast.literal_eval(cell)
    if not isinstance(record, ArrowRecord) or isinstance(cell, str):
        return _from_json(cell)
    if (cleaned := without_nulls(cell)) != cell:
        remark(f"{record.file}: nulls in {column} are left out, as this format fills each absent key with one")
    return cleaned


def _message(turn: dict[str, Any], where: str) -> Message:
    message = {key: value for key, value in turn.items() if not _is_gap(value)}
    named = str(message.pop("from", message.get("role"))).strip().lower()
    content = message.pop("value", message.get("content"))
    if named not in ROLES:
        raise UserError(f"{where}: unknown role {named!r}; the roles are system, user, assistant and tool")
    if named == "function_call":
        content, message["tool_calls"] = "", [_from_json(content)]
    if "function_call" in message:
        message["tool_calls"] = [message.pop("function_call")]
    if "tool_calls" in message:
        content, message["tool_calls"] = content or "", _calls(_from_json(message["tool_calls"]), where)
    if isinstance(content, list) and all(isinstance(part, dict) and part.get("type") == "text" for part in content):
        content = "".join(str(part.get("text")) for part in content)
    if isinstance(content, int | float) or (ROLES[named] == "tool" and isinstance(content, list | dict)):
        content = json.dumps(content, ensure_ascii=False)
    if not isinstance(content, str):
        raise UserError(f"{where}: the content {'is missing' if content is None else 'should be text'}")
    return message | {"role": ROLES[named], "content": content}


def _is_gap(value: Any) -> bool:
    """Parquet fills gaps with nulls, and pandas with NaN."""
    return value in (None, []) or value != value


def _calls(calls: Any, where: str) -> list[dict[str, Any]]:
    try:
        wrapped = [call if "function" in call else {"type": "function", "function": call} for call in calls]
        functions = [(call["function"]["name"], _from_json(call["function"].get("arguments", {}))) for call in wrapped]
    except (TypeError, KeyError, AttributeError):
        raise UserError(f"{where}: tool_calls should be a list of functions, each with a name and arguments") from None
    return [
        call | {"function": {"name": name, "arguments": arguments}}
        for call, (name, arguments) in zip(wrapped, functions, strict=True)
    ]


def _from_json(value: Any) -> Any:
    with suppress(ValueError, TypeError, RecursionError):
        return json.loads(value)
    return value
