"""A real chat model, which these tests download."""

import sys

import peft
import pytest
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.launching import command, curve, train
from tests.support.chats import FINETUNE, chat, loss_by_hand, write_lines

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
FETCH = f"""
import huggingface_hub as hub
try:
    for name in "config.json generation_config.json tokenizer.json tokenizer_config.json model.safetensors".split():
        hub.hf_hub_download({NAME!r}, name)
except OSError as error:
    print("out of reach:", error)
"""


@pytest.mark.slow
@pytest.mark.download
def test_smollm_has_the_loss_computed_by_hand_and_peft_repeats_the_last_one(run, tmp_path):
    if problem := command(sys.executable, "-c", FETCH, env={"HF_HUB_OFFLINE": "0"}).ok().out:
        pytest.skip(f"{NAME} is {problem}")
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
