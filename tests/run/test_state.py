"""All state comes back, and a setting that the user changes takes effect."""

import pytest
import torch
from PIL import Image

from tests.launching import curve, outcome, summary, train
from tests.support import idioms, stateful
from tests.support.launches import FSDP, here, many, train_here, words

from accelerate_template import RunError, UserError, evaluate_run, load_config, load_task
from accelerate_template.store.checkpoint import Checkpoint

STOP = "run.time_limit=1e-9"
ODD = [stateful.OtherType, stateful.Refreshed, stateful.PlainTensor, stateful.Objects, stateful.Streamed]
ODD += [idioms.SecondOptimizer, stateful.Lazily, stateful.ManyMeters]


@pytest.mark.parametrize("task", ODD)
def test_state_in_odd_places_is_resumed_branched_and_loaded(task, run, tmp_path, capsys):
    found = here(unbroken := tmp_path / "unbroken", task, "checkpoint.keep_every=7")
    for _ in range(6):
        here(run, task, STOP)
    here(run, task)
    here(tmp_path / "branch", task, f"run.branch_from={unbroken}/checkpoints/step-7", STOP)
    here(tmp_path / "branch", task)
    assert outcome(run) == outcome(unbroken) == outcome(tmp_path / "branch") and capsys.readouterr().err == ""
    assert evaluate_run(run)["val/loss"] == pytest.approx(found["metrics"]["val/loss"], rel=1e-12)
    assert evaluate_run(run, "best")["val/loss"] == pytest.approx(found["best"]["value"], rel=1e-12)


def test_only_what_has_changed_is_kept(run):
    here(run, stateful.Objects)
    kept = Checkpoint(run / "checkpoints/step-16").read("run/kept")
    assert sorted(kept["objects"]) == ["hidden-0", "meter-0"] and not kept["copies"]


def test_a_stream_without_a_shuffle_buffer_is_not_read_again(run, capsys):
    for limit in (STOP, STOP):
        here(run, stateful.Streamed, "task.is_shuffled=false", limit)
    assert "read again" not in "".join(capsys.readouterr())


def test_an_object_that_a_resume_cannot_make_is_named(run):
    here(run, idioms.LateScheduler, STOP)
    with pytest.raises(UserError, match="self.scheduler, which the task has not made yet"):
        here(run, idioms.LateScheduler)


@pytest.mark.slow
def test_a_refreshed_copy_is_resumed_under_fsdp(run, tmp_path):
    here(tmp_path / "one", stateful.Refreshed)
    first = words(stateful.Refreshed, FSDP, "checkpoint.keep_every=7", f"run.dir={tmp_path / 'two'}")
    many(2, first, [*first, f"run.branch_from={tmp_path}/two/checkpoints/step-7", f"run.dir={run}"]).ok()
    assert outcome(run) == outcome(tmp_path / "two")
    assert curve(run) == pytest.approx(curve(tmp_path / "one"), rel=1e-6)


def test_a_reference_that_is_turned_on_is_the_model_of_that_step(run):
    here(run, stateful.Refreshed, "task.beta=0", STOP)
    weights = Checkpoint(run / "checkpoints/step-1").read("task")
    here(run, stateful.Refreshed, "task.beta=1", "run.allow_changes=true", STOP)
    assert load_task(run).reference[0].weight.equal(weights["model.0.weight"])
    assert here(run, stateful.Refreshed, "task.beta=0", "run.allow_changes=true")["status"] == "finished"


def test_a_tasks_scheduler_wins_unless_a_schedule_is_chosen(run, tmp_path, capsys):
    unset = [word for word in words(stateful.Stepped) if not word.startswith("schedule.")]
    for limit in (STOP, "run.time_limit=null"):
        train_here(run, *unset, limit)
    assert curve(run, "lr") == pytest.approx([0.05 * 0.1 ** (step // 5) for step in range(16)])
    assert load_config([run / "config.yaml"]).schedule.kind == "none" and capsys.readouterr().err == ""
    train_here(chosen := tmp_path / "chosen", *unset, "schedule.kind=cosine", STOP)
    train_here(chosen, *unset)
    assert curve(chosen, "lr")[10] > 0.01


def test_a_change_holds_although_its_launch_is_killed_before_a_checkpoint(run, tmp_path):
    for folder in (run, tmp_path / "unbroken"):
        here(folder, stateful.Halves, STOP)
    changed = ["task.first=24", "run.allow_changes=true"]
    assert train(run, *words(stateful.Halves, *changed), env={"KILL_AT": "2"}).statuses == [-9]
    for folder in (run, tmp_path / "unbroken"):
        here(folder, stateful.Halves, *changed)
    assert outcome(run) == outcome(tmp_path / "unbroken")


def test_other_settings_of_an_order_hold_from_the_next_step(run, tmp_path):
    here(run, stateful.Halves, "optim.lr=0", "checkpoint.keep_every=4")
    here(tmp_path / "other", stateful.Halves, "optim.lr=0", "task.first=24")
    here(
        tmp_path / "branch", stateful.Halves, "task.first=24", "optim.lr=0", f"run.branch_from={run}/checkpoints/step-4"
    )
    assert curve(tmp_path / "branch") == curve(run)[:4] + curve(tmp_path / "other")[4:] != curve(run)


@pytest.mark.slow
def test_noise_and_batch_norm_train_the_same_weights_on_any_processes(tmp_path):
    common = ["train.batch_size=32", "train.micro_batch_size=8", "train.epochs=3", "checkpoint.keep_every=5"]
    here(tmp_path / "1", stateful.Noisy, *common)
    for processes in (2, 4):
        train(tmp_path / str(processes), *words(stateful.Noisy, *common), processes=processes).ok()
    here(tmp_path / "moved", stateful.Noisy, *common, f"run.branch_from={tmp_path}/2/checkpoints/step-5")
    one, *others = [dict(load_task(tmp_path / name).named_parameters()) for name in ("1", "2", "4", "moved")]
    for weights in others:
        torch.testing.assert_close(weights, one, rtol=0, atol=1e-5)


def test_a_replay_names_the_setting_that_changed_later(run):
    here(run, idioms.Base, "schedule.kind=cosine")
    here(run, idioms.Base, "schedule.kind=cosine", "train.steps=20", "run.allow_changes=true")
    with pytest.raises(RunError, match="train.steps: was 16, is now 20"):
        here(run, idioms.Base, "schedule.kind=cosine", "train.steps=20", "run.replay=12")


def test_a_metric_object_that_forward_updates_is_refused(run):
    with pytest.raises(UserError, match="self.accuracy.*Collect"):
        here(run, stateful.WithAMetric)


def test_empty_means_skipped_steps_and_films_are_shown_as_such(run, capsys):
    here(run, stateful.Shown)
    said = capsys.readouterr().out
    assert "val/none n/a" in said and " nan" not in said and summary(run)["skipped_steps"] == 2
    with Image.open(run / "media/val/film/step-16.png") as film:
        assert film.n_frames == 3
