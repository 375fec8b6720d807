import copy

import pytest
from torch import nn

from template import utils


def test_instantiate_builds_nested_targets_twice_and_lets_keywords_win():
    layer = {"_target_": "torch.nn.Linear", "in_features": 2, "out_features": 3}
    config = {"_target_": nn.ModuleList, "modules": [layer, {"_target_": "torch.nn.ReLU"}]}
    before = copy.deepcopy(config)
    assert [type(each) for each in utils.instantiate(config)] == [nn.Linear, nn.ReLU] and config == before
    assert utils.instantiate(layer, out_features=5).out_features == 5


def test_instantiate_names_the_key_that_failed():
    with pytest.raises(utils.UserError, match=r"layers\[1\]._target_: cannot import torch.nn.Nope"):
        utils.instantiate({"layers": [1, {"_target_": "torch.nn.Nope"}]})
