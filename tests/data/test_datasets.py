import pytest

from tests.launching import assert_close, curve, outcome, train
from tests.support import algorithms, idioms
from tests.support.idioms import BATCH
from tests.support.launches import here, many, words
from tests.support.on_policy import SelfTaught

from accelerate_template import UserError
from accelerate_template.store.checkpoint import Checkpoint


@pytest.mark.slow
@pytest.mark.parametrize(
    ("settings", "is_read_again"),
    [(["task.kind=saved"], False), (["task.kind=plain", "task.acts=false"], True), (["task.kind=batches"], True)],
)
def test_an_own_iterable_resumes_exactly_and_is_free_of_the_layout(settings, is_read_again, run, tmp_path):
    settings = words(algorithms.Online, *settings, "data.workers=1")
    many(2, [*settings, f"run.dir={tmp_path / 'unbroken'}"]).ok()
    assert -9 in many(2, [*settings, f"run.dir={run}"], KILL_AT="11").statuses
    assert ("are read again" in many(2, [*settings, f"run.dir={run}"]).ok().err) == is_read_again
    assert outcome(run) == outcome(tmp_path / "unbroken")
    here(tmp_path / "one", algorithms.Online, *settings[1:])
    assert_close(run, tmp_path / "one", 1e-7)


def test_nothing_of_an_iterable_is_read_ahead(run):
    here(run, algorithms.Online, "train.steps=2")
    assert Checkpoint(run / "checkpoints" / "step-2").read("data")["own"]["place"] == 2 * BATCH


def test_processes_that_read_different_items_are_stopped(run):
    train(run, *words(algorithms.Online, "task.drift=1e-9"), processes=2).refused(
        "different training examples", status=1
    )


ROLLOUTS = ["train.rollouts=4", "train.batch_size=5"]  # of 7, 0, 1 and 13 examples, each twice


def test_rollouts_are_dealt_out_in_epochs_and_count_as_the_budget(run):
    found = here(run, SelfTaught, *ROLLOUTS, "schedule.kind=constant", "schedule.warmup=2")
    sizes, means = [5, 2, 5, 2, 1, 1, 5, 5, 3, 5, 5, 3], curve(run, "train/index")
    sums = [round(size * mean) for size, mean in zip(sizes, means, strict=True)]
    assert sum(sums[:2]) == sum(sums[2:4]) == sum(range(7)) and sum(sums[6:9]) == sum(sums[9:]) == sum(range(13))
    assert sums[6:9] != sums[9:] and found["done"] == 1
    finished = [0, 5 / 14, 7 / 14, 12 / 14, 2, 2.5, *(3 + used / 26 for used in (0, 5, 10, 13, 18, 23))]
    assert curve(run, "train/done") == pytest.approx([rollouts / 4 for rollouts in finished])
    assert curve(run, "lr")[0] == 0.025 and set(curve(run, "lr")[4:]) == {0.05}


@pytest.mark.slow
def test_the_rest_of_a_rollout_can_be_skipped_and_the_last_may_be_empty(run):
    assert here(run, SelfTaught, *ROLLOUTS, "task.skip_at=0", "task.sizes=[7,0,1,0]")["step"] == 3


@pytest.mark.slow
def test_a_rollout_resumes_at_every_step_with_the_same_bits(run, tmp_path):
    here(tmp_path / "unbroken", SelfTaught, *ROLLOUTS, "task.skip_at=8")
    while here(run, SelfTaught, *ROLLOUTS, "task.skip_at=8", "run.time_limit=0.001")["status"] == "stopped":
        pass
    assert outcome(run) == outcome(tmp_path / "unbroken")


def test_a_budget_of_rollouts_needs_rollouts(run):
    with pytest.raises(UserError, match="train.rollouts needs Rollouts"):
        here(run, idioms.Base, "train.rollouts=2")


def test_processes_that_collect_different_examples_are_told_of_shares(run):
    train(run, *words(SelfTaught, *ROLLOUTS, "task.fault=disagree"), processes=2).refused(
        "step 1", "map_shares", status=1
    )
