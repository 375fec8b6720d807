"""YAML whose scalars read as people mean them: 3e-4 is a number, 010 is ten, and `no` and 1:30 are text."""

import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import yaml

from ..errors import UserError

MAX_BYTES, MAX_DEPTH = 200_000, 20
MAX_VALUES, MAX_CHARACTERS = 20_000, 1_000_000  # with aliases expanded
WORDS = {"": None, "~": None, "null": None, "true": True, "false": False}
DIGITS = r"[0-9]+(_[0-9]{3})*"


def parse_scalar(text: str) -> Any:
    if text.lower() in WORDS:
        return WORDS[text.lower()]
    if len(text) < 100 and re.fullmatch(rf"[-+]?{DIGITS}", text):
        return int(text)
    if re.fullmatch(rf"[-+]?({DIGITS}\.?[0-9]*|\.[0-9]+)([eE][-+]?[0-9]+)?", text):
        return float(text)
    return float(text.replace(".", "")) if re.fullmatch(r"[-+]?\.(inf|nan)", text, re.IGNORECASE) else text


def load_config_from_yaml(path: str | Path, scalar: Callable[[str], Any] = parse_scalar) -> dict[str, Any]:
    file = Path(path).expanduser()
    try:
        if file.stat().st_size > MAX_BYTES or not file.is_file():
            raise UserError(f"{path}: a config is a file of at most {MAX_BYTES:,} bytes")
        config = parse_yaml(file.read_bytes(), str(path), scalar)
    except OSError as error:
        raise UserError(f"{path}: {error.strerror}") from None
    if not isinstance(config, dict | None):
        raise UserError(f"{path}: a config holds `key: value` lines, not a {type(config).__name__}")
    return config or {}


def parse_yaml(text: bytes, source: str, scalar: Callable[[str], Any] = parse_scalar) -> Any:
    """Returns the value of a YAML text. `scalar` gives the value of text that is not in quotes."""
    try:
        node = yaml.compose(text, yaml.BaseLoader)
        return None if node is None else _Reader(scalar).value(node)
    except yaml.MarkedYAMLError as error:
        if mark := re.search(rb"(?m)^<{7} ", text):
            number = text.count(b"\n", 0, mark.start()) + 1
            raise UserError(f"{source}, line {number}: conflict marks from a merge; keep one side of them") from None
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise UserError(f"{source}{line}: {' '.join(filter(None, [error.context, error.problem]))}") from None
    except yaml.reader.ReaderError as error:
        raise UserError(f"{source}: {error.reason} at position {error.position}. Save it as text in UTF-8") from None
    except RecursionError:
        raise UserError(f"{source}: nested too deeply") from None


def _error_at(node: yaml.Node, problem: str) -> yaml.YAMLError:
    return yaml.MarkedYAMLError(problem=problem, problem_mark=node.start_mark)


class _Reader:
    def __init__(self, scalar: Callable[[str], Any]) -> None:
        self.scalar, self.values, self.characters = scalar, 0, 0

    def value(self, node: yaml.Node, depth: int = 0) -> Any:
        self._check(node, depth)
        if isinstance(node, yaml.ScalarNode):
            return node.value if node.style else self.scalar(node.value)
        if isinstance(node, yaml.SequenceNode):
            return [self.value(item, depth + 1) for item in node.value]
        mapping: dict[str, Any] = {}
        for key, item in node.value:
            if not isinstance(key, yaml.ScalarNode):
                raise _error_at(key, "a key must be plain text")
            if key.value in mapping:
                raise _error_at(key, f"the key {key.value} is repeated")
            self.characters += len(key.value)
            mapping[key.value] = self.value(item, depth + 1)
        bases = mapping.pop("<<", [])
        for base in bases if isinstance(bases, list) else [bases]:
            if not isinstance(base, dict):
                raise _error_at(node, "<< takes a mapping")
            mapping = base | mapping
        return mapping

    def _check(self, node: yaml.Node, depth: int) -> None:
        self.values += 1
        self.characters += len(node.value)
        if depth > MAX_DEPTH:
            raise _error_at(node, "nested too deeply")
        if self.values > MAX_VALUES or self.characters > MAX_CHARACTERS:
            raise _error_at(
                node, f"more than {MAX_VALUES:,} values or {MAX_CHARACTERS:,} characters, with aliases expanded"
            )
        if node.tag.rpartition(":")[2] not in ("str", "seq", "map"):
            raise _error_at(node, f"the tag {node.tag} is not supported")


class _Dumper(yaml.SafeDumper):
    def represent_text(self, text: str) -> yaml.Node:
        style = None if parse_scalar(text) is text else '"'
        return self.represent_scalar("tag:yaml.org,2002:str", text, style)


_Dumper.add_representer(str, _Dumper.represent_text)


def dump_yaml(config: dict[str, Any]) -> str:
    return yaml.dump(config, Dumper=_Dumper, sort_keys=False, allow_unicode=True)
