"""Merges configs/default.yaml, other files and key=value into one tree of values."""

import re
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

from ..utils import UserError, load_config_from_yaml
from ..utils.yaml_files import MAX_DEPTH, parse_yaml
from .schema import BUDGETS

COMMAND_LINE = "command line"


def flatten(config: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for key, value in config.items():
        nested = flatten(value, f"{prefix}{key}.") if isinstance(value, dict) and value else {prefix + key: value}
        if repeated := flat.keys() & nested:
            raise UserError(f"the key {min(repeated)} is repeated")
        flat.update(nested)
    return flat


class Layers:
    """The values, and where each came from. `scalar` reads text that is not in quotes."""

    def __init__(self, files: Sequence[str | Path], overrides: Sequence[str], scalar: Callable[[str], Any]) -> None:
        self.values: dict[str, Any] = {}
        self.sources: dict[str, str] = {}
        self.typed_keys: set[str] = set()
        self.scalar = scalar
        for file in files:
            self._add(flatten(load_config_from_yaml(file, scalar)).items(), str(file))
        self._add([self._parse(override) for override in overrides], COMMAND_LINE)

    def _parse(self, override: str) -> tuple[str, Any]:
        key, equals, text = override.partition("=")
        if not equals or not key:
            raise UserError(f"expected key=value, but got {override!r}")
        self.typed_keys.add(key := re.sub(r"\[(-?\d+)]", r".\1", key))
        is_yaml = text[:1] + text[-1:] in ("[]", "{}", '""', "''")
        return key, parse_yaml(text, key, self.scalar) if is_yaml else self.scalar(text)

    def _add(self, items: Iterable[tuple[str, Any]], source: str) -> None:
        flat = [item for key, value in items for item in flatten({key: value}).items()]
        # Targets go first, as a new one empties its section.
        for key, value in sorted(flat, key=lambda item: not item[0].endswith("_target_")):
            if len(path := key.split(".")) > MAX_DEPTH:
                raise UserError(f"{source}: {key[:40]}... is nested too deeply")
            self._set(*self._place_of(key, source), value, source)
            self.sources |= {".".join(path[:end]): source for end in range(1, len(path) + 1)}

    def _set(self, section: Any, name: Any, value: Any, source: str) -> None:
        if isinstance(section, dict):
            if name == "_target_" and section.get(name, value) != value:
                section.clear()
            if name in BUDGETS and value is not None and id(section) == id(self.values.get("train")):
                section.update(dict.fromkeys(BUDGETS))
            if value in (None, {}) and isinstance(section.get(name), dict) and source != COMMAND_LINE:
                return  # a heading with nothing under it
        section[name] = value

    def _place_of(self, key: str, source: str) -> tuple[Any, Any]:
        """The mapping and the name, or the list and the index."""
        name: Any
        section: Any = self.values
        name, *rest = key.split(".")
        for depth, part in enumerate(rest, 1):
            inner = section[name] if isinstance(section, list) else section.get(name)
            parent, is_index = ".".join(key.split(".")[:depth]), re.fullmatch(r"-?\d+", part)
            if isinstance(inner, list) and is_index:
                if not -len(inner) <= int(part) < len(inner):
                    raise UserError(f"{source}: {key} is past the end of {parent}, which has {len(inner)} items")
            elif not isinstance(inner, dict):
                if key in self.typed_keys and (is_index or isinstance(inner, list)):
                    raise UserError(f"{source}: {parent} has no item {part} here: give all of it, as in {parent}=[a,b]")
                section[name] = {}
            section = section[name]
            name = int(part) if isinstance(section, list) else part
        return section, name
