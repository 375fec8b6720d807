"""Objects from configs that name a class or function under `_target_`."""

import pkgutil
from collections.abc import Callable, Mapping
from typing import Any

from .errors import UserError


def instantiate(config: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Calls `_target_` with `args` and the other keys, built likewise. `kwargs` override keys."""
    return build("config", config, *args, **kwargs)


def build(key: str, config: Any, /, *args: Any, **kwargs: Any) -> Any:
    """`instantiate`, for a config that errors should call `key`."""
    if isinstance(config, list):
        return [build(f"{key}[{index}]", item) for index, item in enumerate(config)]
    if not isinstance(config, Mapping):
        return config
    own = {name: build(f"{key}.{name}", value) for name, value in config.items() if name not in {*kwargs, "_target_"}}
    if "_target_" not in config:
        return own | kwargs
    target = resolve(key, config["_target_"])
    try:
        return target(*args, **own, **kwargs)
    except UserError:
        raise
    except (TypeError, ValueError, AssertionError, OSError, RuntimeError) as error:
        raise UserError(f"{key}: cannot build {config['_target_']}: {error}") from error


def resolve(key: str, target: Any) -> Callable[..., Any]:
    try:
        found = pkgutil.resolve_name(target) if isinstance(target, str) else target
    except (ImportError, AttributeError, ValueError) as error:
        raise UserError(f"{key}._target_: cannot import {target}: {error}") from error
    if not callable(found):
        raise UserError(f"{key}._target_: {target} is not a class or a function")
    return found
