import torch

from template.utils import AverageMeter, reduce_loss
from tests.launching import summary, train
from tests.support import idioms
from tests.support.launches import words


def test_meter_weights_values_and_keeps_no_graph():
    meter = AverageMeter()
    meter.update(torch.ones((), requires_grad=True) * 2, n=3)
    meter.update(6)
    assert (meter.val, meter.sum, meter.count, meter.avg) == (6, 12, 4, 3) and not meter.sum.requires_grad


def test_reduce_loss_needs_no_process_group():
    assert reduce_loss({"a": torch.tensor(2.0), "b": 3.0}, {"a": 5}) == {"a": 2, "b": 3}


def test_a_half_precision_metric_is_summed_in_full_precision(run):
    train(run, *words(idioms.Wide, "train.precision=fp16")).ok()
    assert summary(run)["metrics"]["val/level"] == summary(run)["metrics"]["train/level"] == 1
