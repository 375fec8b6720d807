import random
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from tests.support.chats import task_for

from accelerate_template.chat import packing


def test_a_gpu_sees_few_shapes_and_little_padding():
    draw, shapes, waste = random.Random(0), {False: set(), True: set()}, []
    for _ in range(30):
        lengths = [min(512, int(draw.lognormvariate(4.5, 0.7)) + 1) for _ in range(16)]
        for is_on_gpu, seen in shapes.items():
            rows, width, _ = packing.arrange(lengths, list(range(1, 17)), 2048, is_on_gpu)
            seen.add((rows, width))
        waste.append(rows * width / sum(lengths))
    assert len(shapes[True]) <= 12 < 25 <= len(shapes[False]) and np.mean(waste) < 1.12


@pytest.mark.parametrize("architecture", ["llama", "gpt2", "bloom"])
def test_a_gpus_shapes_change_no_loss(architecture, tmp_path, monkeypatch):
    task = task_for(tmp_path, architecture=architecture)
    batches = [task.collate([task.dataset("train")[index] for index in range(size)]) for size in (1, 9)]
    expected, arrange = [task.log_probs(batch) for batch in batches], packing.arrange
    monkeypatch.setattr(packing, "arrange", lambda *arguments: arrange(*arguments[:-1], True))
    torch.testing.assert_close([task.log_probs(batch) for batch in batches], expected)


def test_flash_attention_is_given_the_examples_bounds():
    config = SimpleNamespace(_attn_implementation="flash_attention_2")
    inputs, _ = packing.model_inputs(config, torch.arange(9), [2, 4, 3], np.arange(9), packs=True)
    assert inputs["position_ids"].tolist() == [[0, 1, 2, 3, 0, 1, 2, 0, 1]] and "attention_mask" not in inputs
    assert inputs["cu_seq_lens_q"].tolist() == [0, 4, 7, 9] and inputs["cu_seq_lens_k"].dtype == torch.int32
    assert inputs["max_length_q"] == 4
