"""Checks the merged values against the schema, and says what is wrong or doubtful about them."""

import functools
import re
import reprlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ValidationError

from ..utils import UserError, warn
from ..utils.errors import did_you_mean
from ..utils.yaml_files import parse_scalar
from .layers import COMMAND_LINE, Layers, flatten
from .schema import Config
from .targets import TARGETED, schema_of

DEFAULT = Path(__file__).parents[2] / "configs" / "default.yaml"
LOOKALIKES = {  # text, and what was probably meant
    r"None": "for no value, write null",
    r"(?i:yes|no|on|off)": "for a switch, write true or false",
    r"\(.*,.*\)|\[[^]]*|[-\d.e]+(, ?[-\d.e]+)+": "for a list, write [a,b]",
}
_warn_once = functools.cache(warn)


def load_config(files: Sequence[str | Path] = (), overrides: Sequence[str] = (), base: Path = DEFAULT) -> Config:
    layers = Layers([base, *files], overrides, parse_scalar)
    as_typed = functools.cache(lambda: Layers([base, *files], overrides, _as_typed).values)
    for name in TARGETED:
        if isinstance(section := layers.values.get(name), dict):
            settings = {key: value for key, value in section.items() if key != "_target_"}
            checked = _check(schema_of(name, section), settings, [name], layers, as_typed)
            resolved = checked.model_dump(mode="json", by_alias=True, exclude_unset=name != "task")
            layers.values[name] = {"_target_": section["_target_"], **resolved}
    config = _check(Config, layers.values, [], layers, as_typed)
    _warn_of_lookalikes(config, {key for key, source in layers.sources.items() if source != str(base)}, overrides)
    _warn_of_a_copy(config, layers.sources.get("run.dir", COMMAND_LINE), base)
    return config


def fields_of(schema: type[BaseModel], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, field in schema.model_fields.items():
        if isinstance(field.annotation, type) and issubclass(field.annotation, BaseModel):
            yield from fields_of(field.annotation, f"{prefix}{name}.")
        else:
            yield prefix + (field.alias or name), field


def _as_typed(text: str) -> str | None:
    return None if parse_scalar(text) is None else text


def _check(schema: type[Any], values: dict[str, Any], prefix: list[str], layers: Layers, as_typed: Any) -> Any:
    while True:
        try:
            return schema.model_validate(values)
        except ValidationError as failure:
            errors = failure.errors()
        numbers = [each for each in errors if each["type"] == "string_type" and type(each["input"]) in (int, float)]
        if not numbers:
            raise _explained(min(errors, key=lambda each: each["type"] != "extra_forbidden"), schema, prefix, layers)
        for error in numbers:  # data.target=007 names a column
            _take_over(values, as_typed()[prefix[0]] if prefix else as_typed(), error["loc"])


def _take_over(values: Any, source: Any, path: Sequence[Any]) -> None:
    for part in path:
        if isinstance(part, int) or (isinstance(values, dict) and part in values):  # others name a union's member
            if not isinstance(values[part], dict | list):
                values[part] = source[part]
                return
            values, source = values[part], source[part]
    raise UserError(f"{'.'.join(map(str, path))} should be text")


def _explained(error: Any, schema: type[BaseModel], prefix: list[str], layers: Layers) -> UserError:
    key = ".".join(map(str, [*prefix, *error["loc"]]))
    source = layers.sources.get(key, "config")
    if error["type"] == "extra_forbidden":
        key = next(iter(flatten({key: error["input"]})))
        fields = dict(fields_of(schema, "".join(f"{name}." for name in prefix))) | dict(fields_of(Config))
        fields |= flatten({name: layers.values.get(name) for name in TARGETED})
        known = [name for name in fields if name not in (key, *TARGETED)]
        return UserError(f"{source}: unknown key {key}{did_you_mean(key, known)}")
    problem = error["msg"].removeprefix("Value error, ").removeprefix("Input ").partition(", unable to")[0]
    problem = {"missing": "is missing", "model_type": "is a section of keys"}.get(error["type"], problem)
    found = "" if isinstance(error["input"], dict) else f", but is {reprlib.repr(error['input'])}"
    hint = "; for no value, write null" * (error["input"] == "None")
    return UserError(f"{source}: {f'{key} {problem}'.strip()}{found}{hint}")


def _warn_of_lookalikes(config: Config, given: set[str], overrides: Sequence[str]) -> None:
    quoted = {each.partition("=")[0] for each in overrides if each.endswith(("'", '"'))}
    for key, value in flatten(config.model_dump()).items():
        is_argument = key.startswith(("model.", "optim."))  # which nothing may have checked
        for text in value if isinstance(value, list) else [value]:
            if key in given - quoted and isinstance(text, str) and (is_argument or text == "None"):
                for advice in (advice for pattern, advice in LOOKALIKES.items() if re.fullmatch(pattern, text[:99])):
                    _warn_once(f"{key} has the text {text!r}; {advice}")


def _warn_of_a_copy(config: Config, source: str, base: Path) -> None:
    home = Path(source).expanduser().parent
    is_of_a_run = source not in (COMMAND_LINE, str(base)) and (home / "task.json").exists()
    if is_of_a_run and config.run.dir and Path(config.run.dir).expanduser().resolve() != home.resolve():
        warn(f"{source} is in {home}, but its run.dir is {config.run.dir}, which this trains. Else add run.dir={home}")
