"""The keys that a section with a `_target_` accepts, as a schema like the others."""

import inspect
from typing import Any, get_args

from pydantic import BaseModel, ConfigDict, Field, create_model

from ..utils import UserError
from ..utils.instantiation import resolve
from .schema import Section

TARGETED = ("task", "model", "optim")


class OpenSection(Section):
    model_config = ConfigDict(extra="allow")


def schema_of(name: str, section: dict[str, Any]) -> type[BaseModel]:
    if "_target_" not in section:
        raise UserError(f"{name}._target_ is missing")
    target: Any = resolve(name, section["_target_"])
    if name == "task":
        if not hasattr(target, "Config"):
            raise UserError(f"task._target_: {section['_target_']} is not a Task")
        return type("Settings", (target.Config, Section), {"model_config": Section.model_config})
    parameters = inspect.signature(target).parameters.values()
    # Fields go by alias, because an argument may have a name that pydantic keeps for itself.
    fields: dict[str, Any] = {
        f"argument_{index}": (_checkable(each), Field(each.default, alias=each.name))
        for index, each in enumerate(parameters)
        if each.kind in (each.POSITIONAL_OR_KEYWORD, each.KEYWORD_ONLY)
    }
    takes_any = any(each.kind == each.VAR_KEYWORD for each in parameters)
    return create_model("Arguments", __base__=OpenSection if takes_any else Section, **fields)


def _checkable(parameter: inspect.Parameter) -> Any:
    """The annotation, if it is one that YAML can express. The target itself judges the rest."""
    plain: dict[Any, Any] = {kind: kind for kind in (int, float, bool, str)}
    plain |= {kind.__name__: kind for kind in plain}
    kinds = [kind for kind in get_args(parameter.annotation) if getattr(kind, "__name__", "") != "Tensor"]
    annotation = float if parameter.name == "lr" and kinds == [float] else parameter.annotation
    kind = plain.get(annotation, Any) if isinstance(annotation, type | str) else Any
    return kind | None if parameter.default is None and kind is not Any else kind
