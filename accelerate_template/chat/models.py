"""Loads a pretrained causal language model, puts LoRA on it, and exports it with all that came with it."""

import json
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import torch
import transformers
from huggingface_hub import hf_hub_download

from ..config import trust
from ..data.seeds import reseed
from ..distributed.devices import dtype_named
from ..errors import UserError, cause_of
from ..model.frozen import freeze_pretrained
from ..model.large_models import load_later, weights_can_wait, without_weights
from ..readers.formats import reading

GENERATION, MORE_TEMPLATES = "generation_config.json", "additional_chat_templates"
WEIGHTS = "model.safetensors"
transformers.logging.disable_progress_bar()


def pretrained(
    name: str,
    saved_config: Any = None,
    dtype: str = "float32",
    revision: str | None = None,
    attn_implementation: str | None = None,
) -> torch.nn.Module:
    """With a saved config nothing is downloaded, as the run has the weights."""
    if "/" in (attn_implementation or "") and not trust.is_vouched_for(str(attn_implementation)):  # code on the Hub
        raise trust.refusal("model.attn_implementation", str(attn_implementation))
    saved_config = saved_config and {key: value for key, value in saved_config.items() if "_implementation" not in key}
    models, configs = transformers.AutoModelForCausalLM, transformers.AutoConfig
    with reading(f"the model {name}"):
        config = (
            configs.for_model(**saved_config)
            if saved_config
            else configs.from_pretrained(name, revision=revision, trust_remote_code=False)
        )
        chosen = (config.dtype or torch.float32) if dtype == "auto" else dtype_named(dtype, "model.dtype")
        options = {"dtype": chosen, "attn_implementation": attn_implementation, "trust_remote_code": False}
        # Under FSDP, each process reads only its rows of the files. Only transformers can read quantised ones.
        if weights_can_wait() and not getattr(config, "quantization_config", None):
            with without_weights():
                model = models.from_config(config, **options)
            if saved_config or load_later(model, lambda: _weight_files(name, revision), f"{model.base_model_prefix}."):
                return model
        if saved_config:
            return models.from_config(config, **options)
        # Kernels from the Hub would make the first launch compute otherwise than a resumed one.
        return models.from_pretrained(name, revision=revision, use_safetensors=True, use_kernels=False, **options)


def _weight_files(name: str, revision: str | None) -> list[Path]:
    """Returns those that `from_pretrained` would read: the one whole file, or else the ones that the index names."""

    def fetch(file: str) -> Path:
        return Path(transformers.utils.cached_file(name, file, revision=revision))

    with suppress(OSError):
        return [fetch(WEIGHTS)]
    index = json.loads(fetch(f"{WEIGHTS}.index.json").read_bytes())
    return list(map(fetch, sorted(set(index["weight_map"].values()))))


def describe(name: str, revision: str | None, chat_template: str | None) -> dict[str, Any]:
    """All of a model but its weights, as JSON: its commit, its config, and its tokenizer's and generation's files."""
    with reading(f"the model {name}"), tempfile.TemporaryDirectory() as folder:
        commit = (
            None if Path(name).is_dir() else Path(hf_hub_download(name, "config.json", revision=revision)).parent.name
        )
        config = transformers.AutoConfig.from_pretrained(name, revision=commit).to_diff_dict()
        tokenizer = transformers.AutoTokenizer.from_pretrained(name, revision=commit)
        tokenizer.chat_template = chat_template or tokenizer.chat_template
        tokenizer.save_pretrained(folder)
        files = {str(file.relative_to(folder)): file.read_text("utf-8") for file in Path(folder).rglob("*.j*")}
        with suppress(OSError):  # not every model has one
            files[GENERATION] = Path(transformers.utils.cached_file(name, GENERATION, revision=commit)).read_text(
                "utf-8"
            )
    return {"name": name, "revision": commit, "config": config, "tokenizer": files}


@contextmanager
def as_folder(files: dict[str, str]) -> Iterator[str]:
    with tempfile.TemporaryDirectory() as folder:
        for name, content in files.items():
            (inner := Path(folder, MORE_TEMPLATES if name.startswith(MORE_TEMPLATES) else "")).mkdir(exist_ok=True)
            (inner / Path(name).name).write_text(content, "utf-8")
        yield folder


def with_lora(model: Any, rank: int, alpha: float | None, targets: list[str] | str | None, seed: int) -> Any:
    import peft

    config = peft.LoraConfig(
        task_type="CAUSAL_LM", r=rank, lora_alpha=alpha or 2 * rank, target_modules=targets or "all-linear"
    )
    config.fan_in_fan_out = any(isinstance(module, transformers.Conv1D) for module in model.modules())
    try:
        model = peft.get_peft_model(freeze_pretrained(model), config, low_cpu_mem_usage=True)
    except ValueError as error:
        raise UserError(f"task.lora_targets: {cause_of(error)[:300]}") from None
    # The adapters are drawn only now, so that they are the same whether or not the base has its values yet.
    reseed(seed)
    for layer in model.modules():
        if isinstance(layer, peft.tuners.lora.LoraLayer):
            for name in layer.adapter_layer_names:
                getattr(layer, name).to_empty(device="cpu").float()
            layer.reset_lora_parameters("default", True)
    return model


def merged(model: Any, base: Any) -> Any:
    """Returns `base` with the model's adapters added to its weights."""
    import peft

    ends = [model.get_input_embeddings(), model.get_output_embeddings()]
    head = base.get_output_embeddings()
    is_tied = head.weight is base.get_input_embeddings().weight
    if is_tied and any(isinstance(layer, peft.tuners.lora.LoraLayer) for layer in ends):
        head.weight = torch.nn.Parameter(head.weight.detach().clone())  # the adapter of one must not reach the other
        base.config.tie_word_embeddings = base.config.get_text_config().tie_word_embeddings = False
    return with_adapters(model, base).merge_and_unload()


def with_adapters(model: Any, base: Any) -> Any:
    """Returns `base` under a copy of the model's adapters."""
    import peft

    twin = peft.get_peft_model(base, model.peft_config["default"])
    peft.set_peft_model_state_dict(twin, peft.get_peft_model_state_dict(model, save_embedding_layers=False))
    return twin.eval()
