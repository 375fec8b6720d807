"""Sections that name a class or a function under `_target_`: builds them, and tells which keys they accept."""

import functools
import importlib
import inspect
from collections.abc import Callable, Mapping
from typing import Any, get_args

from pydantic import BaseModel, ConfigDict, Field, create_model

from ..errors import UserError
from . import trust
from .schema import Section

TARGETED = ("task", "model", "optim")


def instantiate(config: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Calls `_target_` with `args` and the other keys, which are built likewise. `kwargs` override keys."""
    return build("config", config, *args, **kwargs)


def build(key: str, config: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Is `instantiate`, for a config that errors should call `key`."""
    if isinstance(config, list):
        return [build(f"{key}[{index}]", item) for index, item in enumerate(config)]
    if not isinstance(config, Mapping):
        return config
    own = {name: build(f"{key}.{name}", value) for name, value in config.items() if name not in {*kwargs, "_target_"}}
    if "_target_" not in config:
        return own | kwargs
    target = resolve(f"{key}._target_", config["_target_"])
    try:
        return target(*args, **own, **kwargs)
    except UserError:
        raise
    except (TypeError, ValueError, AssertionError, OSError, RuntimeError) as error:
        raise UserError(f"{key}: cannot build {config['_target_']}: {error}") from error


def resolve(key: str, target: object) -> Callable[..., Any]:
    """Returns the class or function of a dotted name. `key` is the setting that has it."""
    is_foreign = isinstance(target, str) and not trust.is_vouched_for(target)
    if is_foreign and not trust.may_import(str(target)):
        raise trust.refusal(key, str(target))
    try:
        found = import_name(target) if isinstance(target, str) else target
    except (ImportError, AttributeError, ValueError, TypeError) as error:
        raise UserError(f"{key}: cannot import {target}: {error}") from error
    if not callable(found):
        raise UserError(f"{key}: {target} is not a class or a function")
    if is_foreign and not trust.may_call(found):
        raise trust.refusal(key, str(target))
    return found


def import_name(dotted: str) -> object:
    """`pkgutil.resolve_name` would hide a failed import inside the module, and say that there is no such module."""
    module_name, *attributes = dotted.replace(":", ".").split(".")
    module = importlib.import_module(module_name)
    while len(attributes) > 1:
        module_name += f".{attributes[0]}"
        try:
            module = importlib.import_module(module_name)
        except ModuleNotFoundError as error:
            if error.name != module_name:
                raise
            break
        del attributes[0]
    return functools.reduce(getattr, attributes, module)


class OpenSection(Section):
    model_config = ConfigDict(extra="allow")


def schema_of(name: str, section: dict[str, Any]) -> type[BaseModel]:
    """Returns the keys that a section accepts, from its task's `Config` or its target's signature."""
    if "_target_" not in section:
        raise UserError(f"{name}._target_ is missing")
    target: Any = resolve(f"{name}._target_", section["_target_"])
    if name == "task":
        if not hasattr(target, "Config"):
            raise UserError(f"task._target_: {section['_target_']} is not a Task")
        return type("Settings", (target.Config, Section), {"model_config": Section.model_config})
    parameters = inspect.signature(target).parameters.values()
    # Fields go by alias, because an argument may have a name that pydantic keeps for itself.
    fields: dict[str, Any] = {
        f"argument_{index}": (_checkable_type(parameter), Field(parameter.default, alias=parameter.name))
        for index, parameter in enumerate(parameters)
        if parameter.kind in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY)
    }
    takes_any = any(parameter.kind == parameter.VAR_KEYWORD for parameter in parameters)
    return create_model("Arguments", __base__=OpenSection if takes_any else Section, **fields)


def _checkable_type(parameter: inspect.Parameter) -> Any:
    """Returns the annotation if it is one that YAML can express. The target itself judges the rest."""
    plain: dict[Any, Any] = {kind: kind for kind in (int, float, bool, str)}
    plain |= {kind.__name__: kind for kind in plain}
    choices = [kind for kind in get_args(parameter.annotation) if getattr(kind, "__name__", "") != "Tensor"]
    annotation = float if parameter.name == "lr" and choices == [float] else parameter.annotation
    kind = plain.get(annotation, Any) if isinstance(annotation, type | str) else Any
    return kind | None if parameter.default is None and kind is not Any else kind
