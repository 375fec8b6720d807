"""A step of an MLP, a GPT and a LoRA fine-tune on one GPU, beside bare loops that are as well tuned.

Without a GPU the models are tiny, and the figures only show that it runs. Nothing is downloaded.
"""

import json
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.flop_counter import FlopCounterMode

from template.models.gpt import GPT
from template.models.mlp import MLP
from template.tasks.lm import summed_cross_entropy

from .measuring import print_table, step_seconds, train
from .memory import make_llama
from accelerate_template import Mean, Task, default_dtype

HAS_GPU = torch.cuda.is_available()
DEVICE = torch.device("cuda" if HAS_GPU else "cpu")
STEPS, LOG_EVERY, LORA_RANK = (60, 10, 16) if HAS_GPU else (8, 2, 2)
if HAS_GPU:
    VOCABULARY, GPT_BATCH, CONTEXT, GPT_SHAPE = 50304, 16, 1024, {"width": 768, "depth": 12, "heads": 12}
    LORA_BATCH, LORA_LENGTH = 8, 512
    LLAMA = {"vocab_size": 32000, "hidden_size": 1536, "intermediate_size": 4096, "num_hidden_layers": 16}
else:
    VOCABULARY, GPT_BATCH, CONTEXT, GPT_SHAPE = 64, 4, 16, {"width": 16, "depth": 1, "heads": 2}
    LORA_BATCH, LORA_LENGTH = 2, 16
    LLAMA = {"vocab_size": 300, "hidden_size": 48, "intermediate_size": 32, "num_hidden_layers": 1}


class Work(NamedTuple):
    settings: list[str]  # for train.py
    model: Callable[[], nn.Module]
    loss: Callable[[Any], Tensor]  # of the model, on a batch that is on the device already
    is_compiled: bool = False


class RandomTokens(Task):
    def build_model(self, **arguments: Any) -> nn.Module:
        return GPT(VOCABULARY, **GPT_SHAPE)

    def dataset(self, split: str) -> list[Tensor]:
        return list(torch.randint(VOCABULARY, (8 * GPT_BATCH, CONTEXT + 1)))

    def forward(self, tokens: Tensor) -> dict[str, Mean]:
        targets = tokens[:, 1:].flatten()
        return {"loss": Mean(summed_cross_entropy(self.model(tokens[:, :-1]).flatten(0, 1), targets), len(targets))}


def mlp() -> Work:
    x, y = torch.randn(64, 64, device=DEVICE), torch.randint(10, (64,), device=DEVICE)
    settings = ["task._target_=template.tasks.digits.Digits"]
    return Work(settings, lambda: MLP(64, 10), lambda model: F.cross_entropy(model(x), y))


def gpt() -> Work:
    tokens = torch.randint(VOCABULARY, (GPT_BATCH, CONTEXT + 1), device=DEVICE)

    def loss(model: nn.Module) -> Tensor:
        return F.cross_entropy(model(tokens[:, :-1]).flatten(0, 1).float(), tokens[:, 1:].flatten())

    settings = ["task._target_=benchmarks.gpu.RandomTokens", "data.path=null", f"train.batch_size={GPT_BATCH}"]
    return Work([*settings, f"train.compile={HAS_GPU}"], lambda: GPT(VOCABULARY, **GPT_SHAPE), loss, HAS_GPU)


def lora(folder: Path) -> Work:
    """All examples have one length and a loss on each token, so that the bare loop wastes nothing."""
    import peft
    import transformers

    make_llama(folder / "llama", LLAMA | {"num_attention_heads": 12})
    (folder / "text.jsonl").write_text((json.dumps({"text": "x" * (LORA_LENGTH - 1)}) + "\n") * 100)
    tokens, dtype = torch.randint(256, (LORA_BATCH, LORA_LENGTH), device=DEVICE), default_dtype()

    def build() -> nn.Module:
        base = transformers.AutoModelForCausalLM.from_pretrained(folder / "llama", dtype=dtype)
        return peft.get_peft_model(base, peft.LoraConfig(r=LORA_RANK, target_modules="all-linear"))

    settings = [
        "--config=configs/finetune.yaml",
        f"model.name={folder / 'llama'}",
        f"data.path={folder / 'text.jsonl'}",
    ]
    settings += [f"model.dtype={str(dtype).removeprefix('torch.')}", f"task.lora_rank={LORA_RANK}"]
    settings += [f"train.batch_size={LORA_BATCH}"]
    return Work(settings, build, lambda model: model(tokens, labels=tokens, use_cache=False).loss)


def bare_loop(work: Work) -> tuple[float, float, float]:
    """Returns a step's seconds and its operations, and the peak in GiB. It has autocast, fused AdamW and a clip."""
    model, dtype = work.model().to(DEVICE), default_dtype()
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    optimizer, autocast = torch.optim.AdamW(weights, 1e-4, fused=True), torch.autocast("cuda", dtype, enabled=HAS_GPU)
    with FlopCounterMode(display=False) as counter:
        with autocast:
            loss = work.loss(model)
        loss.backward()
    loss_of, times = torch.compile(work.loss) if work.is_compiled else work.loss, []
    scaler = torch.GradScaler(enabled=dtype == torch.float16)
    if HAS_GPU:
        torch.cuda.reset_peak_memory_stats()
    for step in range(1, STEPS + 1):
        optimizer.zero_grad()
        with autocast:
            loss = loss_of(model)
        scaler.scale(loss).backward()
        scaler.unscale_(optimizer)
        nn.utils.clip_grad_norm_(weights, 1.0)
        scaler.step(optimizer)
        scaler.update()
        if step % LOG_EVERY == 0:
            loss.item()
            times.append({"step": step, "train_seconds": time.perf_counter()})
    return step_seconds(times), counter.get_total_flops(), torch.cuda.max_memory_allocated() / 2**30 if HAS_GPU else 0


def matmul_rate() -> float:
    """Returns the operations a second of a large product, which stand in for the card's peak."""
    size, times = 8192 if HAS_GPU else 256, []
    matrix = torch.randn(size, size, dtype=default_dtype(), device=DEVICE)
    for _ in range(9):
        start = time.perf_counter()
        (matrix @ matrix)[0, 0].item()
        times.append(time.perf_counter() - start)
    return 2 * size**3 / statistics.median(times)


def run() -> None:
    torch.backends.cuda.matmul.allow_tf32 = True
    peak_rate, rows = matmul_rate(), []
    with tempfile.TemporaryDirectory() as folder:
        for name, work in {"MLP": mlp(), "GPT": gpt(), "LoRA": lora(Path(folder))}.items():
            common = [f"train.steps={STEPS}", f"log.every={LOG_EVERY}", "eval.splits=[]", "ema.decay=null"]
            summary, lines = train(*work.settings, *common, "optim.lr=1e-4")
            ours, (bare, operations, bare_gib) = step_seconds(lines), bare_loop(work)
            shares = [f"{operations / seconds / peak_rate:.0%}" for seconds in (ours, bare)]
            memory = [summary["metrics"].get("memory/peak_gib", 0), bare_gib]
            rows.append([name, ours * 1e3, bare * 1e3, ours / bare, *shares, *memory])
            print(*rows[-1], file=sys.stderr)  # so that a later failure does not lose it
            torch.cuda.empty_cache()
    card = torch.cuda.get_device_name() if HAS_GPU else "no GPU, so tiny models on the CPU"
    print(f"{card}; torch {torch.__version__}. MFU is over a large product's {peak_rate / 1e12:.3g} TFLOP/s.")
    print_table(["model", "ms a step", "bare loop", "ratio", "MFU", "bare loop", "peak, GiB", "bare loop"], rows)
