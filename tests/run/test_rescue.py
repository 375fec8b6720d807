"""A fault saves the last finished step if the state is still that, and never otherwise."""

import time

import pytest

from tests.launching import outcome, rows, summary, train
from tests.support import idioms, stateful
from tests.support.launches import FSDP, here, many, words

from accelerate_template import load_config

RARE = ["checkpoint.every=5", "checkpoint.best_metric=null"]


@pytest.mark.parametrize(
    ("task", "place", "step"),
    [
        (stateful.Fragile, "example", 7),
        (stateful.Fragile, "before_step", 7),
        (stateful.Fragile, "forward", 7),
        (stateful.Fragile, "after_eval", 9),
        (stateful.Fragile, "half of after_eval", None),
        (stateful.Collecting, "reward", 7),
        (stateful.Collecting, "half of collect", None),
    ],
)
def test_a_fault_on_one_process(task, place, step, run, tmp_path, monkeypatch):
    here(tmp_path / "unbroken", task, *RARE)
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError) as fault:
        patch.setenv("FAIL_IN", place)
        here(run, task, *RARE)
    notes = " ".join(fault.value.__notes__)
    assert (f"Step {step} is saved" if step else "The last checkpoint is of step 5") in notes and "to go on:" in notes
    assert ("index 47 of the train data" in notes) == (place == "example")
    assert {path.name for path in run.glob("checkpoints/*")} == {"step-5", f"step-{step or 5}"}
    here(run, task, *RARE)
    assert outcome(run) == outcome(tmp_path / "unbroken")


def test_weights_that_the_step_has_perturbed_are_not_saved(run, monkeypatch):
    monkeypatch.setenv("FAIL_IN", "forward"), monkeypatch.setenv("PERTURB", "1")
    with pytest.raises(ZeroDivisionError):
        here(run, stateful.Fragile, *RARE)
    assert [path.name for path in run.glob("checkpoints/*")] == ["step-5"]


@pytest.mark.slow
@pytest.mark.parametrize("layout", ["seed=0", FSDP])
def test_a_fault_on_the_second_process_alone(layout, tmp_path):
    runs = []
    for task, place in [(stateful.Fragile, "example"), (stateful.Collecting, "reward")]:
        told = train(tmp_path / place, *words(task, *RARE, layout), processes=2, env={"FAIL_IN": place}).err
        assert f"a bug in {place}" in told and "Step 7 is saved" in told
        runs += [words(task, *RARE, layout, f"run.dir={tmp_path / name}") for name in (place, f"{place}-unbroken")]
    many(2, *runs).ok()
    for place in ("example", "reward"):
        assert outcome(tmp_path / place) == outcome(tmp_path / f"{place}-unbroken")


@pytest.mark.slow
@pytest.mark.parametrize(("place", "processes"), [("step", 1), ("evaluation", 1), ("evaluation", 2)])
def test_a_stop_signal_does_not_wait_for_an_evaluation(place, processes, run, tmp_path):
    settings = words(stateful.Signalled)
    train(run, *settings, processes=processes, env={"SIGNAL_IN": place}).ok()
    assert (summary(run)["status"], summary(run)["step"], rows(run)[-1]["step"]) == ("stopped", 6, 6)
    many(processes, *([*settings, f"run.dir={folder}"] for folder in (run, tmp_path / "unbroken"))).ok()
    assert outcome(run) == outcome(tmp_path / "unbroken")


@pytest.mark.slow
@pytest.mark.parametrize("call", ["map_shares", "end_run", "skip_rest"])
def test_a_call_on_one_rank_alone_is_named(call, run):
    train(run, *words(stateful.Lonely, f"task.call={call}"), processes=2).refused(f"rank 0 called {call}")


def test_by_default_a_run_saves_every_quarter_of_an_hour(run, monkeypatch):
    assert load_config().checkpoint.every_time == 15 * 60
    now, seconds = time.monotonic, []
    monkeypatch.setattr(idioms.Base, "before_step", lambda task, done: seconds.append(200))
    monkeypatch.setattr("time.monotonic", lambda: now() + sum(seconds))
    here(run, idioms.Base, "checkpoint.every=500", "checkpoint.keep=9", "checkpoint.best_metric=null")
    assert {path.name for path in run.glob("checkpoints/*")} == {"step-5", "step-10", "step-15", "step-16"}
