"""The model as it was when training began, which DPO and a KL term compare the trained one with."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import nn

from ..errors import UserError
from ..model.large_models import frozen_copy


class Reference(nn.Module):
    """Make it in `build_model`, and keep it on the task. With LoRA it copies only the adapters, and shares the base."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.has_lora = hasattr(model, "peft_config")
        self.copies = nn.ModuleDict({name: frozen_copy(part) for name, part in self._parts(model).items()})

    @contextmanager
    def instead_of(self, model: Any) -> Iterator[Any]:
        """Gives the reference model to call, without gradients."""
        with torch.no_grad(), ExitStack() as hooks:
            for name, part in self._parts(model).items() if self.has_lora else ():
                copy = self.copies[name]
                hooks.enter_context(part.register_forward_hook(lambda _, inputs, __, copy=copy: copy(*inputs)))
            yield model if self.has_lora else self.copies["model"]
        torch.clear_autocast_cache()  # whose casts of the adapters have no gradients

    def _parts(self, model: Any) -> dict[str, nn.Module]:
        if not self.has_lora:
            return {"model": model}
        owners = dict.fromkeys(name.rpartition(".")[0] for name, _ in model.named_parameters() if ".lora_" in name)
        parts = {owner.replace(".", "-"): model.get_submodule(owner) for owner in owners}
        if not all(isinstance(part, nn.Linear) for part in parts.values()):
            raise UserError("with a reference model, task.lora_targets can name only linear layers")
        return parts
