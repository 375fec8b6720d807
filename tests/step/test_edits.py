"""The usual edits of the step give a plain loop's weights, however the batch is split and wherever the run stops."""

import json
import random

import pytest
import torch

from tests.launching import curve, script
from tests.support import edits
from tests.support.launches import FSDP, words

from accelerate_template import UserError, load_config, load_task
from accelerate_template.task import build_task

EDITS = edits.IN_A_PASS + edits.AROUND_IT
_generator = random.Random(0)
ALONE = [([edit], 1 + (edit in edits.IN_A_PASS)) for edit in EDITS]
COMPOSED = [(_generator.sample(EDITS, _generator.randint(2, 5)), _generator.choice([0, 2, 5])) for _ in range(12)]


def settings_of(chosen, start, run, *more):
    own = [f"task.edits={chosen}", f"task.start={start}", "ema.decay=null", "eval.splits=[]", "checkpoint.every=99"]
    return words(edits.Edited, *own, "wandb.mode=disabled", f"run.dir={run}", *more)


def with_stops(settings):
    """Stops after the first step, which is inside an update of two steps, and before late edits begin."""
    return [[*settings, f"run.time_limit={limit}"] for limit in ("1e-9", "null")]


def assert_plain(run):
    expected = edits.plain_weights(task := build_task(load_config([run / "config.yaml"])))
    found = load_task(run).state_dict()
    torch.testing.assert_close(found, expected, rtol=1e-7, atol=1e-8, msg=lambda text: f"{task.settings}: {text}")


@pytest.mark.parametrize(("chosen", "start"), ALONE + COMPOSED, ids=str)
def test_on_one_process_whole_and_in_micro_batches(chosen, start, tmp_path):
    edits.train(settings_of(chosen, start, tmp_path / "whole"))
    for settings in with_stops(settings_of(chosen, start, tmp_path / "split", "train.micro_batch_size=5")):
        edits.train(settings)
    assert_plain(tmp_path / "whole"), assert_plain(tmp_path / "split")


@pytest.mark.slow
def test_on_two_processes_with_overlap(tmp_path):
    runs = []
    for number, (chosen, start) in enumerate(ALONE + COMPOSED):
        layout = ["distributed.overlap=true", f"train.micro_batch_size={4 if number % 2 else 6}"]
        runs += with_stops(settings_of(chosen, start, tmp_path / str(number), *layout))
    assert "summed by torch's DDP" in script("tests/support/edits.py", json.dumps(runs), processes=2).ok().out
    for run in tmp_path.iterdir():
        assert_plain(run)


@pytest.mark.slow
def test_under_fsdp(tmp_path):
    runs = []
    for edit in ("two_losses", "two_backwards", "two_passes", "every_second", "never_zeroes"):
        layout = [FSDP, "train.micro_batch_size=4", "task.has_rare=false"]
        runs += with_stops(settings_of([edit], 0, tmp_path / edit, *layout))
    script("tests/support/edits.py", json.dumps(runs), processes=2).ok()
    for run in tmp_path.iterdir():
        assert_plain(run)


@pytest.mark.parametrize(
    ("edit", "told"), [("stray", "not by the loss of run.loss"), ("other_items", "different items")]
)
def test_what_depends_on_the_split_is_refused_in_the_step_where_it_begins(edit, told, run):
    with pytest.raises(UserError, match=told) as refusal:
        edits.train(settings_of([edit], 5, run, "train.micro_batch_size=5", "checkpoint.every=2"))
    assert "in step 6" in refusal.value.__notes__[0]


def test_losses_of_different_items_are_plain_in_a_batch_that_is_not_split(run):
    edits.train(settings_of(["other_items"], 0, run))
    assert_plain(run)
    assert len(curve(run, "train/call_2/loss")) == len(curve(run))
