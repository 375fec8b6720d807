"""Makes a config from configs/default.yaml, other files and the command line, and says what is wrong with it."""

import functools
import json
import os
import re
import reprlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError
from pydantic.fields import FieldInfo
from pydantic_core import ErrorDetails

from ..console import note, warn
from ..errors import UserError, did_you_mean
from ..project import is_run, project_root
from ..redaction import HIDDEN, hide_setting
from ..remote import fetch, local_path, url_of
from . import trust
from .schema import BUDGETS, FREE_KEYS, Config
from .targets import TARGETED, schema_of
from .yaml import MAX_DEPTH, load_config_from_yaml, parse_scalar, parse_yaml

Schema = TypeVar("Schema", bound=BaseModel)
COMMAND_LINE = "command line"
LOOKALIKES = {  # text, and what was probably meant
    r"None": "for no value, write null",
    r"(?i:yes|no|on|off)": "for a switch, write true or false",
    r"\(.*,.*\)|\[[^]]*|[-\d.e]+(, ?[-\d.e]+)+": "for a list, write [a,b]",
}
_warn_once, _note_once = functools.cache(warn), functools.cache(note)


def load_config(files: Sequence[str | Path] = (), overrides: Sequence[str] = (), base: Path | None = None) -> Config:
    """Lays the files, and then each key=value, over `base`, which by default is the project's configs/default.yaml.

    If the config continues a run or branches from one, a key that none of these sets has that run's value.
    """
    base = base or project_root() / "configs" / "default.yaml"
    layers = Layers([base, *files], overrides)
    config = resolve_config(layers)
    _warn_of_lookalikes(config, {key for key, source in layers.sources.items() if source != str(base)}, overrides)
    _warn_of_a_copied_run(config, layers.sources.get("run.dir", COMMAND_LINE), base)
    if (run := _earlier_run(config)) and (kept := settings_to_keep(config, set(layers.sources), stored_settings(run))):
        trust.note_origin(kept, is_of_a_run=True)
        _note_once(f"as in {run}, {', '.join(f'{key}={json.dumps(value)}' for key, value in kept.items())}")
        config = resolve_config(Layers([base, *files], overrides).add(kept.items(), str(run / "config.yaml")))
    require_secrets(config)
    return config


def resolve_config(layers: "Layers") -> Config:
    """Checks the merged values, and fills in the defaults."""
    for name in TARGETED:
        if isinstance(section := layers.values.get(name), dict):
            with suppress(trust.Untrusted):  # which is refused when it is built, as reading it does no harm
                settings = {key: value for key, value in section.items() if key != "_target_"}
                checked = _validate(schema_of(name, section), settings, [name], layers)
                resolved = checked.model_dump(mode="json", by_alias=True, exclude_unset=name != "task")
                layers.values[name] = {"_target_": section["_target_"], **resolved}
    return _validate(Config, layers.values, [], layers)


def require_secrets(config: Config) -> None:
    for key, value in flatten(config.model_dump(mode="json")).items():
        hide_setting(key, value)  # so that no message repeats it
        if HIDDEN in str(value):
            raise UserError(f"{key} has a secret, which a run does not keep. Give it again, as {key}=...")


def secret_overrides(config: Config) -> list[str]:
    """Returns the overrides that give a stored copy of this config its secrets back."""
    values = flatten(config.model_dump(mode="json"))
    return [f"{key}={json.dumps(value)}" for key, value in values.items() if hide_setting(key, value) != value]


def _earlier_run(config: Config) -> Path | None:
    own = [local_path(config.run.dir)] if config.run.dir and not config.train.overfit else []
    parent = local_path(config.run.branch_from).resolve().parents[1:2] if config.run.branch_from else ()
    for file in [run / name for run in [*own, *parent] if url_of(run) for name in ("task.json", "config.yaml")]:
        file.unlink(missing_ok=True)
        fetch(file)
    return next(filter(is_run, [*own, *parent]), None)


def stored_settings(run: Path) -> dict[str, Any]:
    return flatten(load_config_from_yaml(run / "config.yaml"))


def settings_to_keep(config: Config, given: set[str], stored: dict[str, Any]) -> dict[str, Any]:
    """Returns those of a run that decide its result, that the config would change, and that nobody has asked to."""
    values, kept = flat_values(config), {}
    for key, value in stored.items():
        section, _, name = key.partition(".")
        has_its_target = section in TARGETED and values.get(f"{section}._target_") == stored.get(f"{section}._target_")
        is_known = key in values or (has_its_target and section != "task" and "." not in name)
        is_open = key not in given and not key.startswith(FREE_KEYS) and not (section == "train" and name in BUDGETS)
        if is_known and is_open and (has_its_target or section not in TARGETED) and value != values.get(key):
            kept[key] = value
    return kept


def flatten(config: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    """Returns nested sections as one dict with dotted keys."""
    flat: dict[str, Any] = {}
    for key, value in config.items():
        nested = flatten(value, f"{prefix}{key}.") if isinstance(value, dict) and value else {prefix + key: value}
        if repeated := flat.keys() & nested:
            raise UserError(f"the key {min(repeated)} is repeated")
        flat.update(nested)
    return flat


def flat_values(config: Config) -> dict[str, Any]:
    """Secrets are hidden, so they may change under a run, and comparing two configs prints none."""
    return flatten(hide_setting("", config.model_dump(mode="json")))


def fields_of(schema: type[BaseModel], prefix: str = "") -> Iterator[tuple[str, FieldInfo]]:
    for name, field in schema.model_fields.items():
        if isinstance(field.annotation, type) and issubclass(field.annotation, BaseModel):
            yield from fields_of(field.annotation, f"{prefix}{name}.")
        else:
            yield prefix + (field.alias or name), field


class Layers:
    """The merged values, and where each came from. `scalar` reads text that is not in quotes."""

    def __init__(
        self, files: Sequence[str | Path], overrides: Sequence[str], scalar: Callable[[str], Any] = parse_scalar
    ) -> None:
        self.files, self.overrides, self.scalar = files, overrides, scalar
        self.values: dict[str, Any] = {}
        self.sources: dict[str, str] = {}
        self._overridden: set[str] = set()
        for file in files:
            values = flatten(load_config_from_yaml(file, scalar))
            trust.note_origin(values, is_of_a_run := is_run(Path(file).expanduser().parent))
            self.add([item for item in values.items() if not (is_of_a_run and _is_foreign_wandb(*item))], str(file))
        parsed = [self._parse(override) for override in overrides]
        trust.note_origin([value for _, value in parsed], is_of_a_run=False)
        self.add(parsed, COMMAND_LINE)

    @functools.cached_property
    def as_text(self) -> dict[str, Any]:
        """The same values, with every number and switch as it was typed."""
        return Layers(self.files, self.overrides, lambda text: None if parse_scalar(text) is None else text).values

    def _parse(self, override: str) -> tuple[str, Any]:
        key, equals, text = override.partition("=")
        if not equals or not key:
            raise UserError(f"expected key=value, but got {override!r}")
        key = re.sub(r"\[(-?\d+)]", r".\1", key)
        self._overridden.add(key)
        is_yaml = text[:1] + text[-1:] in ("[]", "{}", '""', "''")
        return key, parse_yaml(os.fsencode(text), key, self.scalar) if is_yaml else self.scalar(text)

    def add(self, items: Iterable[tuple[str, Any]], source: str) -> "Layers":
        flat = [item for key, value in items for item in flatten({key: value}).items()]
        # Targets go first, as a new one empties its section.
        for key, value in sorted(flat, key=lambda item: not item[0].endswith("_target_")):
            if len(path := key.split(".")) > MAX_DEPTH:
                raise UserError(f"{source}: {key[:40]}... is nested too deeply")
            container, name = self._find(key, source)
            self._set(container, name, value, source)
            self.sources |= {".".join(path[:end]): source for end in range(1, len(path) + 1)}
        return self

    def _set(self, container: Any, name: str | int, value: Any, source: str) -> None:
        if isinstance(container, dict):
            if name == "_target_" and container.get(name, value) != value:
                container.clear()
            if name in BUDGETS and value is not None and id(container) == id(self.values.get("train")):
                container.update(dict.fromkeys(BUDGETS))
            if value in (None, {}) and isinstance(container.get(name), dict) and source != COMMAND_LINE:
                return  # a heading with nothing under it
        container[name] = value

    def _find(self, key: str, source: str) -> tuple[Any, str | int]:
        """Returns the dict and the name, or the list and the index, that a dotted key stands for."""
        parts = key.split(".")
        container: Any = self.values
        name: Any = parts[0]
        for depth, part in enumerate(parts[1:], 1):
            inner = container[name] if isinstance(container, list) else container.get(name)
            parent, is_index = ".".join(parts[:depth]), re.fullmatch(r"-?\d+", part)
            if isinstance(inner, list) and is_index:
                if not -len(inner) <= int(part) < len(inner):
                    raise UserError(f"{source}: {key} is past the end of {parent}, which has {len(inner)} items")
            elif not isinstance(inner, dict):
                if key in self._overridden and (is_index or isinstance(inner, list)):
                    raise UserError(f"{source}: {parent} has no item {part} here: give all of it, as in {parent}=[a,b]")
                container[name] = {}
            container = container[name]
            name = int(part) if isinstance(container, list) else part
        return container, name


def _is_foreign_wandb(key: str, value: Any) -> bool:
    """Where results go is for the project to say. A run may only keep them at home."""
    if key.partition(".")[0] != "wandb":
        return False
    if key == "wandb.mode":
        return value not in ("offline", "disabled")
    return not (isinstance(value, str) and trust.is_vouched_for(value))


def _validate(schema: type[Schema], values: dict[str, Any], prefix: list[str], layers: Layers) -> Schema:
    while True:
        try:
            return schema.model_validate(values)
        except ValidationError as failure:
            errors = failure.errors()
        wanted_text = [e for e in errors if e["type"] == "string_type" and type(e["input"]) in (int, float)]
        if not wanted_text:
            unknown_first = sorted(errors, key=lambda error: error["type"] != "extra_forbidden")
            raise _explain(unknown_first[0], schema, prefix, layers)
        for error in wanted_text:  # data.target=007 names a column
            _copy_value(layers.as_text[prefix[0]] if prefix else layers.as_text, values, error["loc"])


def _copy_value(source: Any, target: Any, path: Sequence[str | int]) -> None:
    for part in path:
        if isinstance(part, int) or (isinstance(target, dict) and part in target):  # others name a union's member
            if not isinstance(target[part], dict | list):
                target[part] = source[part]
                return
            source, target = source[part], target[part]
    raise UserError(f"{'.'.join(map(str, path))} should be text")


def _explain(error: ErrorDetails, schema: type[BaseModel], prefix: list[str], layers: Layers) -> UserError:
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
    found = "" if isinstance(error["input"], dict) else f", but is {reprlib.repr(hide_setting(key, error['input']))}"
    hint = "; for no value, write null" if error["input"] == "None" else ""
    return UserError(f"{source}: {f'{key} {problem}'.strip()}{found}{hint}")


def _warn_of_lookalikes(config: Config, given: set[str], overrides: Sequence[str]) -> None:
    quoted = {override.partition("=")[0] for override in overrides if override.endswith(("'", '"'))}
    for key, value in flatten(config.model_dump()).items():
        is_argument = key.startswith(("model.", "optim."))  # which nothing may have checked
        for text in value if isinstance(value, list) else [value]:
            if key in given - quoted and isinstance(text, str) and (is_argument or text == "None"):
                for pattern, advice in LOOKALIKES.items():
                    if re.fullmatch(pattern, text[:99]):
                        _warn_once(f"{key} has the text {text!r}; {advice}")


def _warn_of_a_copied_run(config: Config, source: str, base: Path) -> None:
    home = Path(source).expanduser().parent
    is_of_a_run = source not in (COMMAND_LINE, str(base)) and is_run(home)
    if is_of_a_run and config.run.dir and Path(config.run.dir).expanduser().resolve() != home.resolve():
        warn(f"{source} is in {home}, but its run.dir is {config.run.dir}, which this trains. Else add run.dir={home}")
