"""The tensor that `run.loss` returns."""

from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor

from ..errors import UserError
from ..model.modules import edit_count

weighed_backward: ContextVar[Callable[..., None] | None] = ContextVar("weighed_backward", default=None)


class Loss(Tensor):
    """A micro-batch's mean loss, or anything that it has a gradient through, such as its sum with a penalty.

    Its `backward` applies the micro-batch's share of the global batch and fp16's loss scale, so train.py need not.
    """

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with torch._C.DisableTorchFunctionSubclass():
            result = function(*args, **(kwargs or {}))
            for value in result if isinstance(result, tuple | list) else [result]:
                if type(value) is Tensor and value.grad_fn:
                    value.__class__ = cls
        return result

    def backward(  # type: ignore[override]
        self, gradient: Tensor | None = None, retain_graph: bool | None = None, **options: Any
    ) -> None:
        if not (backward := weighed_backward.get()):
            raise UserError("the loss must go backward inside the loop over micro-batches, which weighs it")
        backward(self, gradient, retain_graph=retain_graph, **options)

    def was_changed_in_place(self) -> bool:
        with torch._C.DisableTorchFunctionSubclass():  # a subclass's attributes are slow to read
            return edit_count([self]) > 0

    def as_plain(self) -> Tensor:
        with torch._C.DisableTorchFunctionSubclass():
            return self.as_subclass(Tensor)

    def __format__(self, spec: str) -> str:
        return format(self.as_plain(), spec)
