import copy
import os

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file
from torch import nn

from template import utils


def read(tmp_path, text):
    (tmp_path / "c.yaml").write_text(text)
    return utils.load_config_from_yaml(tmp_path / "c.yaml")


def test_scalars_read_as_people_mean_them(tmp_path):
    assert read(tmp_path, "") == {}
    found = read(tmp_path, "{a: 3e-4, b: no, c: 010, d: 1:30, e: true, f: null, g: '5', h: 10_000}")
    assert list(found.values()) == [0.0003, "no", 10, "1:30", True, None, "5", 10000]


BOMB = "a0: &a0 [x, x]\n" + "".join(f"a{n + 1}: &a{n + 1} [{', '.join([f'*a{n}'] * 9)}]\n" for n in range(12))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a: 1\na: 2", "line 2: the key a is repeated"),
        ("a: !!python/object/apply:print [1]", "not supported"),
        ("a: " + "[" * 5000 + "]" * 5000, "nested too deeply"),
        ("a: &a [*a]", "nested too deeply"),
        (BOMB, "aliases expanded"),
        ("a: 1\n" * 100_000, "at most"),
        ("- a", "not a list"),
        ("a: [1", "line 1"),
    ],
    ids=range(8),
)
def test_bad_yaml_is_refused_with_its_cause(text, message, tmp_path):
    with pytest.raises(utils.UserError, match=message):
        read(tmp_path, text)


@given(st.text() | st.sampled_from(["1e3", "null", "no", "010", "", "<<"]) | st.floats(allow_nan=False) | st.integers())
def test_a_saved_value_reads_back_the_same(tmp_path, value):
    utils.save_config({"key": value}, tmp_path)
    found = utils.load_config_from_yaml(tmp_path / "config.yaml")["key"]
    assert found == value and type(found) is type(value)


def test_instantiate_builds_nested_targets_twice_and_lets_keywords_win():
    layer = {"_target_": "torch.nn.Linear", "in_features": 2, "out_features": 3}
    config = {"_target_": nn.ModuleList, "modules": [layer, {"_target_": "torch.nn.ReLU"}]}
    before = copy.deepcopy(config)
    assert [type(each) for each in utils.instantiate(config)] == [nn.Linear, nn.ReLU] and config == before
    assert utils.instantiate(layer, out_features=5).out_features == 5


def test_instantiate_names_the_key_that_failed():
    with pytest.raises(utils.UserError, match=r"layers\[1\]._target_: cannot import torch.nn.Nope"):
        utils.instantiate({"layers": [1, {"_target_": "torch.nn.Nope"}]})


def test_each_run_dir_is_new_and_not_open_to_all(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    mask = os.umask(0o022)
    folders = {utils.create_run_dir("~/runs") for _ in range(3)}
    os.umask(mask)
    assert folders == set((tmp_path / "runs").iterdir()) and len(folders) == 3
    assert {folder.stat().st_mode & 0o777 for folder in folders} == {0o755}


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
