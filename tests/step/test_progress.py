import pytest

from tests.launching import TOY, summary, train
from tests.support.layouts import noted


@pytest.mark.slow
def test_under_a_time_budget_all_ranks_follow_one_clock(run, tmp_path):
    settings = [TOY, "train.time=1s", "task.step_seconds=0.01", f"task.notes={tmp_path}"]
    train(run, *settings, "run.time_limit=0.001", processes=2).ok()
    train(run, *settings, processes=2).ok()
    assert noted(tmp_path, "sum", 0) == noted(tmp_path, "sum", 1)
    assert summary(run)["status"] == "finished" and summary(run)["train_seconds"] >= 1 and summary(run)["step"] <= 100
