import collections
import json

import numpy as np
import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load, save

from template.utils import UserError

from accelerate_template.model import tensor_files
from accelerate_template.model.serialize import pack, unpack
from accelerate_template.store import checkpoint

Transition = collections.namedtuple("Transition", "state action reward more")


def through_files(state):
    packed, tensors = pack(state)
    stored = load(save({name: each.clone(memory_format=torch.contiguous_format) for name, each in tensors.items()}))
    return unpack(json.loads(json.dumps(packed)), stored.__getitem__)


@pytest.mark.parametrize(
    "state",
    [
        {"a/b": torch.ones(1), "a": {"b": torch.zeros(1)}, "$tensor": "a/b"},
        {(1, "x"): [None, True, 2**100, -float("inf"), "é", b"\0\xff"], 3: {1, 2}},
        [np.float32(0.1), np.int64(3), np.bool_(True), np.arange(6, dtype=np.uint16).reshape(2, 3).T, np.zeros((0, 2))],
        [
            np.array(["a", "bc"]),
            np.array([(1, 2.0)], [("x", "i4"), ("y", "f8")]),
            np.array(1j),
            np.arange(3, dtype=">i4"),
        ],
        [torch.eye(2).to_sparse(), torch.ones(2, dtype=torch.complex128), torch.ones(2).bfloat16()],
        collections.deque([1, 2], maxlen=3),
        [collections.Counter("aab"), collections.OrderedDict(b=1), collections.defaultdict(list, a=[1])],
        np.random.default_rng(0).bit_generator.state,
        [[n, 0.5, "x", (n,)] for n in range(200)],
        [{"x": torch.full([2], n), "ragged": np.zeros(n % 3)} for n in range(200)],
    ],
)
def test_a_state_comes_back_as_it_was(state):
    assert repr(through_files(state)) == repr(state)


def test_a_long_list_of_transitions_is_a_few_arrays():
    memory = collections.deque(Transition(np.full(3, n), n % 2, n / 7, {"over": n > 9}) for n in range(5000))
    packed, tensors = pack([*through_files(memory), memory[0]])  # as after a resume
    assert len(json.dumps(packed)) < 2000 and len(tensors) < 10
    last = through_files(memory)[-1]
    assert (last.state.tolist(), last.action, last.reward, last.more) == ([4999] * 3, 1, 4999 / 7, {"over": True})


def test_arrays_are_not_copied():
    array = np.zeros((4, 2), np.float32)
    assert pack({"memory": array[:3]})[1]["memory"].data_ptr() == array.ctypes.data


@pytest.mark.parametrize("value", [object(), np.array([None]), range(3)])
def test_what_needs_a_pickle_is_named(value):
    with pytest.raises(UserError, match="outer/0/inner is a"):
        pack({"outer": [{"inner": value}]})


def test_a_checkpoints_file_is_opened_as_often_for_many_tensors_as_for_few(tmp_path, monkeypatch):
    def times_opened(count):
        snapshot = checkpoint.take_snapshot({"task": {str(n): torch.full([2], n) for n in range(count)}}, 0)
        folder, opened = tmp_path / str(count), []
        checkpoint.write_manifest(folder, snapshot, [checkpoint.write_shard(folder, snapshot, 0)])
        with monkeypatch.context() as patch:
            patch.setattr(tensor_files, "safe_open", lambda *a, **k: opened.append(a) or safe_open(*a, **k))
            assert checkpoint.Checkpoint(folder).keep_open().read("task")[str(count - 1)].tolist() == [count - 1] * 2
        return len(opened)

    assert 0 < times_opened(3) == times_opened(300)
