"""For `make check-gpu`: whether a device's kernels decode what one whole pass computes."""

import torch
from transformers import LlamaConfig, LlamaForCausalLM

from .sampling import Request, sample

TOKENS = 48


@torch.no_grad()
def check_sampling(device: torch.device) -> tuple[bool, str]:
    """Samples in bf16 from a small random model, with and without padding, and scores the tokens again in fp32."""
    torch.manual_seed(0)
    sizes = {"hidden_size": 256, "intermediate_size": 256, "num_hidden_layers": 2, "num_attention_heads": 4}
    model = LlamaForCausalLM(LlamaConfig.from_dict({"vocab_size": 64, "initializer_range": 0.08, **sizes})).eval()
    gaps = []
    for prompts in ([[3, 4, 5]], [[3, 4, 5], [6, 7, 8, 9, 10]]):
        with torch.autocast(device.type, torch.bfloat16):
            completions = sample(model.to(device), [Request(prompt, 0) for prompt in prompts], TOKENS, ends=[])
        for prompt, (tokens, log_probs) in zip(prompts, completions, strict=True):
            logits = model.cpu()(torch.tensor([prompt + tokens])).logits[0, len(prompt) - 1 : -1]
            gaps.append((logits.log_softmax(1)[range(TOKENS), tokens] - torch.tensor(log_probs)).abs().max().item())
    return max(
        gaps
    ) < 0.25, f"a language model's sampled log-probabilities are within {max(gaps):.1g} of a whole pass's"
