import time

import pytest
import torch
from torch import nn

from template.utils import AverageMeter, GlobalTimer, exclude_from_timer, get_param_count, reduce_loss


@pytest.fixture
def clock(monkeypatch):
    now = [0.0]
    monkeypatch.setattr(time, "perf_counter", lambda: now[0])
    return now


def test_timer_counts_only_while_running_and_carries_its_total(clock):
    timer, resumed = GlobalTimer(), GlobalTimer()
    for action in (timer.start, timer.pause, timer.resume):
        action()
        clock[0] += 1
    resumed.load_state_dict(timer.state_dict())
    resumed.start()
    clock[0] += 1
    assert resumed.get_time() == 3
    resumed.reset()
    assert resumed.get_time() == 0


def test_exclusion_nests_survives_exceptions_and_keeps_the_name(clock):
    timer = GlobalTimer()

    @exclude_from_timer(timer)
    def evaluate():
        with exclude_from_timer(timer):
            clock[0] += 1
        clock[0] += 1
        raise KeyError

    for running in (False, True):
        with pytest.raises(KeyError):
            evaluate()
        assert (timer.running, timer.get_time()) == (running, 0)
        timer.start()
    assert evaluate.__name__ == "evaluate"


def test_meter_weights_values_and_keeps_no_graph():
    meter = AverageMeter()
    meter.update(torch.ones((), requires_grad=True) * 2, n=3)
    meter.update(6)
    assert (meter.val, meter.sum, meter.count, meter.avg) == (6, 12, 4, 3) and not meter.sum.requires_grad


def test_reduce_loss_needs_no_process_group():
    assert reduce_loss({"a": torch.tensor(2.0), "b": 3.0}, {"a": 5}) == {"a": 2, "b": 3}


def test_a_tied_weight_counts_once():
    model = nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 3))
    model[1].weight = model[0].weight
    model[1].bias.requires_grad_(False)
    assert (get_param_count(model), get_param_count(model, trainable_only=True)) == (15, 12)
