"""Merges configs/default.yaml, other files and key=value into one checked Config."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ValidationError

from ..utils import UserError, load_config_from_yaml
from ..utils.errors import did_you_mean
from ..utils.yaml_files import MAX_DEPTH, parse_scalar, parse_yaml
from .schema import BUDGETS, Config
from .targets import TARGETED, schema_of

DEFAULT = Path(__file__).parents[2] / "configs" / "default.yaml"
COMMAND_LINE = "command line"


def load_config(files: Sequence[str | Path] = (), overrides: Sequence[str] = (), base: Path = DEFAULT) -> Config:
    layers = Layers()
    for file in [base, *files]:
        layers.add(list(flatten(load_config_from_yaml(file)).items()), str(file))
    layers.add([layers.parse(override) for override in overrides], COMMAND_LINE)
    for name in TARGETED:
        if isinstance(section := layers.values.get(name), dict):
            settings = {key: value for key, value in section.items() if key != "_target_"}
            checked = layers.check(schema_of(name, section), settings, f"{name}.")
            resolved = checked.model_dump(mode="json", by_alias=True, exclude_unset=name != "task")
            layers.values[name] = {"_target_": section["_target_"], **resolved}
    return layers.check(Config, layers.values, "")


def flatten(config: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for key, value in config.items():
        nested = flatten(value, f"{prefix}{key}.") if isinstance(value, dict) and value else {prefix + key: value}
        if repeated := flat.keys() & nested:
            raise UserError(f"the key {min(repeated)} is repeated")
        flat.update(nested)
    return flat


def fields_of(schema: type[BaseModel], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, field in schema.model_fields.items():
        if isinstance(field.annotation, type) and issubclass(field.annotation, BaseModel):
            yield from fields_of(field.annotation, f"{prefix}{name}.")
        else:
            yield prefix + (field.alias or name), field


class Layers:
    """The values so far, and where each came from."""

    def __init__(self) -> None:
        self.values: dict[str, Any] = {}
        self.sources: dict[str, str] = {}
        self.as_typed: dict[str, str] = {}

    def parse(self, override: str) -> tuple[str, Any]:
        key, equals, text = override.partition("=")
        if not equals or not key:
            raise UserError(f"expected key=value, but got {override!r}")
        self.as_typed[key] = text
        is_yaml = text[:1] + text[-1:] in ("[]", "{}", '""', "''")
        return key, parse_yaml(text, key) if is_yaml else parse_scalar(text)

    def add(self, items: list[tuple[str, Any]], source: str) -> None:
        items = [item for key, value in items for item in flatten({key: value}).items()]
        # Targets go first, as a new one empties its section.
        for key, value in sorted(items, key=lambda item: not item[0].endswith("_target_")):
            *path, name = key.split(".")
            if len(path) > MAX_DEPTH:
                raise UserError(f"{source}: {key[:40]}... is nested too deeply")
            section = self.values
            for part in path:
                if not isinstance(section.get(part), dict):
                    section[part] = {}
                section = section[part]
            if name == "_target_" and section.get(name, value) != value:
                section.clear()
            if path == ["train"] and name in BUDGETS and value is not None:
                section.update(dict.fromkeys(BUDGETS))
            if not (value in (None, {}) and isinstance(section.get(name), dict) and source != COMMAND_LINE):
                section[name] = value  # but a heading with nothing under it changes nothing
            self.sources |= {".".join([*path, name][:end]): source for end in range(1, len(path) + 2)}

    def check(self, schema: type[Any], values: dict[str, Any], prefix: str) -> Any:
        try:
            return schema.model_validate(values)
        except ValidationError as errors:
            error = min(errors.errors(), key=lambda error: error["type"] != "extra_forbidden")
        path = [str(part) for part in error["loc"]]
        key = (prefix + ".".join(path)).rstrip(".")
        if key in self.as_typed and not isinstance(error["input"], str) and _wants_text(error):
            section = values  # data.target=007 names a column, and is no number
            for part in path[:-1]:
                section = section[part]
            section[path[-1]] = self.as_typed[key]
            return self.check(schema, values, prefix)
        source = self.sources.get(key, "config")
        if error["type"] == "extra_forbidden":
            key = next(iter(flatten({key: error["input"]})))
            fields = dict(fields_of(schema, prefix)) | dict(fields_of(Config))
            fields |= flatten({name: self.values.get(name) for name in TARGETED})
            known = [name for name in fields if name not in (key, *TARGETED)]
            raise UserError(f"{source}: unknown key {key}{did_you_mean(key, known)}")
        problem = error["msg"].removeprefix("Value error, ").removeprefix("Input ").partition(", unable to")[0]
        problem = {"missing": "is missing", "model_type": "is a section of keys"}.get(error["type"], problem)
        found = "" if isinstance(error["input"], dict) else f", but is {error['input']!r}"
        raise UserError(f"{source}: {f'{key} {problem}'.strip()}{found}")


def _wants_text(error: Any) -> bool:
    return error["type"] == "string_type" and error["input"] is not None
