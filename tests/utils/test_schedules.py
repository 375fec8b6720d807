import math

import numpy as np
import pytest
import torch

from template.utils import LerpFloat, LerpTensor, cosine_lr, wsd_lr


def rates(schedule, at, *args, groups=1, **options):
    optimizer = torch.optim.SGD([{"params": [torch.zeros(1)]} for _ in range(groups)])
    adjust = schedule(optimizer, *args, **options)
    found = []
    for step in at:
        adjust(step)
        found += [group["lr"] for group in optimizer.param_groups]
    return found


def test_cosine_warms_up_from_above_zero_and_then_follows_the_formula():
    expected = [2 * (step + 1) / 10 for step in range(10)] + [1 + math.cos(math.pi * e / 90) for e in range(90)]
    assert rates(cosine_lr, range(100), 2.0, 10, 100) == pytest.approx(expected)


def test_cosine_stays_at_its_floor_past_the_end():
    assert rates(cosine_lr, [100, 190], 1.0, 10, 100) == [0, 0]
    assert rates(cosine_lr, [100, 190], 1.0, 10, 100, floor=0.1) == [0.1, 0.1]


def test_cosine_takes_a_warmup_as_long_as_the_run_or_none():
    assert rates(cosine_lr, [9, 10], 1.0, 10, 10) == [1, 0]
    assert rates(cosine_lr, [0], 1.0, 0, 10) == [1]


def test_each_group_gets_its_own_rate_as_a_plain_float():
    found = rates(cosine_lr, [np.int64(0)], np.array([1.0, 3.0]), 2, 10, groups=2)
    assert found == [0.5, 1.5] and {type(rate) for rate in found} == {float}
    with pytest.raises(ValueError, match="3 base rates for 2"):
        rates(cosine_lr, [], [1, 2, 3], 2, 10, groups=2)


def test_wsd_is_flat_and_then_falls_in_a_line():
    assert rates(wsd_lr, [0, 10, 80, 90, 100], 1.0, 10, 100, 20) == pytest.approx([0.1, 1, 1, 0.5, 0])


@pytest.mark.parametrize(
    ("line", "fraction", "expected"),
    [
        ((0, 0.3, 0.1), 1, 0.3),
        ((0, 1, 0.1), 1, 1.0),
        ((0, 1, 0.1), 0.59, 0.5),
        ((2, 10, 2), -1, 2),
        ((2, 10, 2), 7, 10),
        ((64, 8, 8), 0.5, 32),
    ],
)
def test_lerp_rounds_down_clamps_and_keeps_ints(line, fraction, expected):
    value = LerpFloat(*line)(fraction)
    assert value == expected and type(value) is type(expected)


def test_lerp_tensor_is_one_tensor_that_is_written_only_when_it_changes():
    lerp = LerpTensor(0, 8, 4, device="cpu")
    tensor = lerp(0)
    version = tensor._version
    assert lerp(0.4) is tensor and tensor._version == version
    assert lerp(0.5) is tensor and tensor.item() == 4 and tensor.dtype == torch.int32 and tensor.ndim == 0
