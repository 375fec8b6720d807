import math

import pytest
import torch
from torch import nn

from template.utils import EMA, FreezeParameters, WeightEMA, soft_update


def filled(value, dtype=torch.float32):
    model = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2)).to(dtype)
    return fill(model, value)


def fill(model, value):
    for tensor in model.state_dict().values():
        tensor.fill_(value)
    return model


def masked():
    model = filled(0)
    model.register_buffer("mask", torch.tensor([0.0, -torch.inf]))
    return model


def test_soft_update_moves_parameters_and_statistics_in_place_and_copies_integers():
    target = filled(0)
    address = target[0].weight.data_ptr()
    soft_update(target, filled(8), 0.25)
    assert target[0].weight.eq(2).all() and target[1].running_mean.eq(2).all()
    assert target[1].num_batches_tracked == 8 and target[0].weight.data_ptr() == address


@pytest.mark.parametrize("other", [nn.Sequential(nn.Linear(2, 2)), nn.Sequential(nn.Linear(2, 1), nn.BatchNorm1d(2))])
def test_soft_update_refuses_another_architecture(other):
    with pytest.raises(ValueError, match="differ in"):
        soft_update(filled(0), other, 0.5)


def test_ema_of_a_bf16_model_moves_and_can_be_called():
    model = filled(1, torch.bfloat16)
    ema = EMA(model, 0.999)
    fill(model, 2)
    for _ in range(100):
        ema.update()
    assert ema.module[0].weight[0, 0].item() == pytest.approx(2 - 0.999**100, rel=1e-5)
    assert not ema.train()(torch.ones(1, 2, dtype=torch.bfloat16)).requires_grad and not ema.module.training


@pytest.mark.parametrize("wrap", [nn.DataParallel, lambda model: torch.compile(model, backend="eager")])
def test_ema_follows_a_wrapped_model(wrap):
    model = filled(0)
    ema = EMA(wrap(model), 0.5)
    fill(model, 4)
    ema.update()
    assert ema.module.state_dict()["0.weight"].eq(2).all()


def test_cosine_decay_rises_to_one():
    ema = EMA(filled(0), 0.9, "cosine", steps=10)
    for k in range(11):
        assert ema.current_decay() == pytest.approx(1 - 0.1 * (1 + math.cos(math.pi * k / 10)) / 2)
        ema.update()


def test_warmup_continues_after_a_resume():
    ema, resumed = EMA(filled(0), 0.99, "warmup"), EMA(filled(1), 0.99, "warmup")
    for _ in range(5):
        ema.update()
    resumed.load_state_dict(ema.state_dict())
    assert resumed.current_decay() == 6 / 15 and resumed.module[0].weight.eq(0).all()


def test_freezing_takes_a_generator_and_restores_each_flag_after_an_exception():
    model = nn.Linear(1, 1)
    model.bias.requires_grad_(False)
    with pytest.raises(KeyError), FreezeParameters(model.parameters()):
        assert not model(torch.ones(1)).requires_grad
        raise KeyError
    assert (model.weight.requires_grad, model.bias.requires_grad) == (True, False)


def test_a_mask_survives_in_a_target():
    source, target = masked(), masked()
    ema = EMA(source, 0.5)
    source.mask[0] = 4
    soft_update(target, source, 0.25), ema.update()
    assert (target.mask.tolist(), ema.module.mask.tolist()) == ([1, -math.inf], [4, -math.inf])


def test_weight_ema_lends_the_model_its_average_and_gives_the_exact_weights_back():
    model = filled(0.1)
    ema, twin = WeightEMA(model, 0.9, "warmup"), EMA(model, 0.9, "warmup")
    for value in (1 / 3, 7.7):
        fill(model, value)
        ema.update(), twin.update()
    with ema.applied():
        torch.testing.assert_close(model.state_dict(), twin.module.state_dict(), rtol=0, atol=0)
    torch.testing.assert_close(model.state_dict(), filled(7.7).state_dict(), rtol=0, atol=0)
