"""Writes a model as its own library loads it. Models of transformers are known by their methods, without an import."""

import re
import shutil
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from ..errors import ExportError, UserError, cause_of
from .modules import named_tensors


def pretrained_part(task: nn.Module) -> Any:
    """Returns the task's one trained model that has `save_pretrained`, if it has just one."""
    found, waiting = [], list(task.children())
    for module in waiting:
        if not hasattr(module, "save_pretrained"):
            waiting += module.children()
        elif any(weight.requires_grad for weight in module.parameters()):
            found.append(module)
    return found[0] if len(found) == 1 else None


def export_pretrained(model: Any, tokenizer: Any, folder: Path) -> None:
    def write(fresh: Path) -> None:
        save_whole_model(model, fresh)
        if hasattr(tokenizer, "save_pretrained"):
            tokenizer.save_pretrained(fresh)

    write_checked(folder, write, lambda fresh: check_weights(fresh, model))


def write_checked(folder: Path, write: Callable[[Path], None], check: Callable[[Path], None]) -> None:
    """Replaces the folder by a fresh one. If that cannot be written or fails its check, there is none."""
    shutil.rmtree(folder, ignore_errors=True)
    with tempfile.TemporaryDirectory(prefix=".partial-", dir=folder.parent) as scratch:
        (fresh := Path(scratch, folder.name)).mkdir()
        write(fresh)
        check(fresh)
        fresh.rename(folder)


def save_whole_model(model: Any, folder: Path) -> None:
    """transformers refuses to save some generation configs that it loads, so that one is written as it is."""
    if hasattr(model, "peft_config") or not (own := getattr(model, "generation_config", None)):
        return model.save_pretrained(folder)
    model.generation_config = type(own).from_model_config(model.config)
    try:
        model.save_pretrained(folder)
    finally:
        model.generation_config = own
    own.to_json_file(folder / "generation_config.json")


@contextmanager
def opening_export() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise ExportError(f"the export is dropped, as it does not open: {cause_of(error)}") from None


def check_weights(folder: Path, model: Any) -> None:
    """Raises unless the model's library finds these weights in the folder. They stay mapped from their files."""
    with opening_export():
        ours, theirs = _weights_of_both(folder, model)
    for name, tensor in ours.items():
        if name not in theirs or not torch.equal(tensor.to(theirs[name].dtype), theirs[name]):
            raise ExportError(f"the export is dropped, as its {name} is not the trained one")


def _weights_of_both(folder: Path, model: Any) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
    if hasattr(model, "peft_config"):
        import peft

        peft.PeftConfig.from_pretrained(str(folder))
        ours = peft.get_peft_model_state_dict(model, save_embedding_layers=False)
        return ours, peft.load_peft_weights(str(folder), device="cpu")
    if not type(model).__module__.startswith("transformers."):  # a class of the user's may need more arguments
        return {}, {}
    return model.state_dict(), type(model).from_pretrained(folder).state_dict()


def convert_weights(model: nn.Module, dtype: torch.dtype) -> None:
    """Is `model.to(dtype)`, but for what transformers keeps in fp32, such as a router's bias. Refuses an overflow."""
    kept = {id(tensor) for module in model.modules() for tensor in _kept_in_fp32(module, dtype)}
    for name, tensor in model.state_dict(keep_vars=True).items():
        if torch.is_tensor(tensor) and tensor.is_floating_point() and id(tensor) not in kept:
            converted = tensor.data.to(dtype)
            if (overflows := converted.to_dense().isinf() & tensor.data.to_dense().isfinite()).any():
                largest = tensor.data.to_dense()[overflows].abs().max().item()
                raise UserError(
                    f"--dtype: {name} holds {largest:.3g}, which is too large for {dtype}. Use bf16 or fp32"
                )
            tensor.data = converted


def _kept_in_fp32(module: nn.Module, dtype: torch.dtype) -> list[Tensor]:
    patterns = [*(getattr(module, "_keep_in_fp32_modules_strict", None) or ())]
    patterns += (getattr(module, "_keep_in_fp32_modules", None) or ()) if dtype == torch.float16 else ()
    tensors = named_tensors(module) if patterns else {}
    return [tensor for name, tensor in tensors.items() if re.search("|".join(patterns).replace("*", ".*"), name)]
