from torch import nn

from template.utils import get_param_count


def test_a_tied_weight_counts_once():
    model = nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 3))
    model[1].weight = model[0].weight
    model[1].bias.requires_grad_(False)
    assert (get_param_count(model), get_param_count(model, trainable_only=True)) == (15, 12)
