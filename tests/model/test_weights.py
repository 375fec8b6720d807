import pytest
import torch
from safetensors.torch import load_file
from torch import nn

from template import utils


def tied():
    model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))
    model[1].weight = model[0].weight
    return model


def test_weights_are_saved_under_plain_keys_with_ties(tmp_path):
    model = tied()
    utils.save_model(torch.compile(nn.DataParallel(model), backend="eager"), tmp_path / "m.safetensors")
    assert load_file(tmp_path / "m.safetensors").keys() == model.state_dict().keys()
    loaded = utils.load_model(tied(), tmp_path / "m.safetensors", device="cpu")
    assert loaded[1].weight is loaded[0].weight
    torch.testing.assert_close(loaded.state_dict(), model.cpu().state_dict())


def test_a_pickle_and_other_weights_are_refused(tmp_path):
    torch.save(tied(), tmp_path / "m.pt")
    utils.save_model(nn.Linear(2, 2), tmp_path / "other.safetensors")
    for name in ("m.pt", "other.safetensors"):
        with pytest.raises(utils.UserError, match=name):
            utils.load_model(tied(), tmp_path / name)
