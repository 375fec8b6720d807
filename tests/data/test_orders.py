import numpy as np
import pytest
import torch

from tests.launching import outcome
from tests.support import idioms
from tests.support.launches import here

from accelerate_template import UserError
from accelerate_template.data.orders import Shuffle


@pytest.mark.parametrize("length", [2, 1000, 2**16, 2**16 + 1, 100_003])
def test_a_shuffle_without_memory_has_each_index_once_in_any_pieces(length):
    whole, pieces = Shuffle(length, 0)[:], Shuffle(length, 0)
    assert np.array_equal(np.sort(whole), np.arange(length))
    assert np.array_equal(np.concatenate([pieces[start : start + 999] for start in range(0, length, 999)]), whole)


def test_it_is_as_disordered_as_a_real_one():
    order, other = (Shuffle(10**8, seed)[:100_000] for seed in (0, 1))
    pairs = [(order[1:], order[:-1]), (order, np.arange(len(order))), (order, other)]
    assert all(abs(np.corrcoef(*pair)[0, 1]) < 0.015 for pair in pairs) and order.mean() == pytest.approx(5e7, rel=0.01)


class Long(idioms.Base):
    def epoch_order(self, epoch):
        torch.manual_seed(int(self.model[0].bias[0].abs() * 1e9))
        return torch.randint(idioms.ROWS, [60])


def test_a_long_order_is_stored_once_an_epoch_and_only_while_a_checkpoint_needs_it(run, tmp_path, monkeypatch):
    monkeypatch.setattr("accelerate_template.data.orders.LONG", 50)
    settings = ["checkpoint.every=1", "checkpoint.best_metric=null"]
    here(tmp_path / "unbroken", Long, *settings)
    for _ in range(8):
        here(run, Long, *settings, "run.time_limit=1e-9")
    (file,) = run.glob("orders/*")
    content = file.read_bytes()
    file.write_bytes(content[:-8])
    with pytest.raises(UserError, match="is missing or damaged"):
        here(run, Long, *settings)
    file.write_bytes(content)
    here(run, Long, *settings)
    assert outcome(run) == outcome(tmp_path / "unbroken") and not file.exists()
