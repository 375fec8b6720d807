import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.overrides import TorchFunctionMode

from template.utils import AutoGradClipper, get_grad_norm


class Calls(TorchFunctionMode):
    def __init__(self):
        self.names = []

    def __torch_function__(self, function, types, args=(), kwargs=None):
        self.names.append(function.__name__)
        return function(*args, **(kwargs or {}))


def clip(clipper, norm):
    weight = clipper.model.weight
    weight.grad = torch.full_like(weight, norm)
    return clipper.clip_gradients()


def make(*args):
    return AutoGradClipper(nn.Linear(1, 1, bias=False).double(), *args)


def test_norm_equals_torchs_without_reading_any_tensor():
    model = nn.Sequential(nn.Linear(3, 4), nn.Linear(4, 2))
    assert get_grad_norm(model) == 0
    model(torch.ones(3)).sum().backward()
    with Calls() as calls:
        norm = get_grad_norm(model)
    assert "item" not in calls.names
    torch.testing.assert_close(norm, nn.utils.clip_grad_norm_(model.parameters(), math.inf))


@given(st.lists(st.floats(1e-3, 1e3), min_size=10, max_size=60), st.floats(0, 100), st.integers(10, 30))
def test_threshold_is_numpys_percentile_of_the_window(norms, percentile, length):
    clipper = make(percentile, length)
    for count, norm in enumerate(norms, 1):
        threshold = clip(clipper, norm)
        expected = np.percentile(norms[:count][-length:], percentile) if count >= 10 else None
        assert threshold == expected
        assert clipper.model.weight.grad.item() == pytest.approx(min(norm, expected or norm), rel=2e-3)


def test_the_norm_is_computed_once():
    clipper = make()
    for norm in range(1, 12):
        with Calls() as calls:
            clip(clipper, norm)
    assert calls.names.count("_foreach_norm") == 1


@pytest.mark.parametrize("poison", [math.nan, math.inf])
def test_a_norm_that_is_not_finite_is_not_remembered(poison):
    clipper = make(50)
    for norm in [*range(1, 11), poison]:
        clip(clipper, norm)
    assert clip(clipper, 11) == 6


def test_history_survives_a_resume():
    clipper, resumed = make(50), make(50)
    for norm in range(1, 11):
        clip(clipper, norm)
    resumed.load_state_dict(clipper.state_dict())
    assert clip(resumed, 11) == 6
