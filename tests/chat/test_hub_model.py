"""A real chat model, which these tests download."""

import subprocess
import sys

import peft
import pytest
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.launching import curve, train
from tests.support.chats import FINETUNE, chat, loss_by_hand, write_lines

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
FETCH = f"""
from transformers import AutoModelForCausalLM, AutoTokenizer
AutoTokenizer.from_pretrained({NAME!r})
AutoModelForCausalLM.from_pretrained({NAME!r})
"""


@pytest.mark.slow
def test_smollm_has_the_loss_computed_by_hand_and_peft_repeats_the_last_one(run, tmp_path):
    if subprocess.run(["env", "HF_HUB_OFFLINE=0", sys.executable, "-c", FETCH], capture_output=True).returncode:
        pytest.skip(f"cannot download {NAME}")
    records = [
        chat("Hi!", "Hello.", "What is 2 + 2?", "It is 4.", system="Be brief."),
        chat("Sky?", " Blue", "Sea?", "Too"),
    ]
    data = write_lines(tmp_path / "chats.jsonl", records)
    settings = [f"model.name={NAME}", f"data.path={data}", f"data.val_path={data}", "task.lora_rank=8", "optim.lr=1e-3"]
    train(run, FINETUNE, *settings, "train.steps=3", "train.batch_size=2", "log.every=1", "task.samples=1").ok()

    tokenizer = AutoTokenizer.from_pretrained(NAME)
    base = AutoModelForCausalLM.from_pretrained(NAME, dtype="float32")
    assert curve(run)[0] == pytest.approx(loss_by_hand(base, tokenizer, records), rel=1e-5)
    tuned = peft.PeftModel.from_pretrained(base, run / "pretrained")
    assert curve(run, "val/loss")[-1] == pytest.approx(loss_by_hand(tuned, tokenizer, records), rel=1e-4)
    assert curve(run, "val/loss")[-1] < curve(run)[0] - 0.1 and len(tuned.peft_config["default"].revision) == 40
    checkpoint = sum(file.stat().st_size for file in (run / "checkpoints" / "step-3").iterdir())
    assert checkpoint < 5 * (run / "pretrained" / "adapter_model.safetensors").stat().st_size + 10e6
