"""Writes a trained model for transformers or peft, and checks it as its user would load it."""

import json
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from torch import Tensor

from ..errors import ExportError
from ..model.exports import opening_export
from .models import GENERATION

# The most by which the exported model's logits may differ from the trained one's, as a share of their spread.
TOLERANCES = {torch.float32: 1e-3, torch.float16: 2e-2, torch.bfloat16: 1e-1}
PROBES = ["The quick brown fox jumps over the lazy dog.", "What is 12 + 30? It is 42.", 'def f(x):\n    return "é"']


def save_generation_config(folder: Path, original: str | None, end_tokens: list[int]) -> None:
    """Writes the base model's, with every token on which the trained model ends an answer."""
    file = folder / GENERATION
    settings = json.loads(original or (file.read_bytes() if file.exists() else "{}"))
    own = token_list(settings.get("eos_token_id"))
    if new := [token for token in end_tokens if token not in own]:
        settings |= {"eos_token_id": own + new, "_from_model_config": False}
    file.write_text(json.dumps(settings, indent=2) + "\n", "utf-8")


def token_list(ids: int | list[int] | None) -> list[int]:
    return [] if ids is None else np.ravel(ids).tolist()


def check_tokens(folder: Path, tokenizer: Any, end_tokens: list[int]) -> None:
    """Raises unless the folder has this tokenizer and its template, and stops at these tokens."""
    with opening_export():
        theirs = transformers.AutoTokenizer.from_pretrained(folder)
        stops = transformers.GenerationConfig.from_pretrained(folder)
    is_same = all(tokenizer.encode(text) == theirs.encode(text) for text in PROBES)
    if not is_same or theirs.chat_template != tokenizer.chat_template:
        raise ExportError("the export is dropped, as its tokenizer or its chat template is not the run's")
    if missing := set(end_tokens) - set(token_list(stops.eos_token_id)):
        raise ExportError(f"the export is dropped, as it would not stop at {tokenizer.decode(sorted(missing))}")


def check_logits(folder: Path, model: Any, tokenizer: Any, end_tokens: list[int]) -> None:
    """Raises unless the folder, opened by transformers or peft alone, computes what this model does."""
    dtype, is_adapter = model.get_input_embeddings().weight.dtype, (folder / "adapter_config.json").exists()
    with opening_export():
        theirs = (
            _open_adapter(folder, dtype) if is_adapter else transformers.AutoModelForCausalLM.from_pretrained(folder)
        )
    if "flash" in str(model.config._attn_implementation):  # which has no kernel for the CPU
        model.set_attn_implementation("sdpa")
    theirs.set_attn_implementation(model.config._attn_implementation)  # not all of them cap the scores
    probes = [[*tokenizer.encode(text), *end_tokens] for text in PROBES]
    expected, found = _centred_logits(model, probes), _centred_logits(theirs, probes)
    gap = ((found - expected).norm() / expected.norm().clamp(min=1e-30)).item()
    if not gap <= (tolerance := TOLERANCES.get(dtype, TOLERANCES[torch.float32])):
        raise ExportError(
            f"the export is dropped, as its logits differ from the trained model's by {gap:.2g} of their spread, and "
            f"{tolerance:g} is allowed in {dtype}. Export it in fp32, or LoRA's adapters without merging them"
        )


def _open_adapter(folder: Path, dtype: torch.dtype) -> Any:
    import peft

    return peft.AutoPeftModelForCausalLM.from_pretrained(folder, dtype=dtype)


@torch.no_grad()
def _centred_logits(model: Any, probes: list[list[int]]) -> Tensor:
    logits = torch.cat([model(input_ids=torch.tensor([probe]), use_cache=False).logits[0] for probe in probes]).float()
    return logits - logits.mean(1, keepdim=True)
