import pytest

from tests.launching import curve
from tests.support import algorithms, idioms
from tests.support.launches import here, words

from accelerate_template import UserError, evaluate_run, load_task
from accelerate_template.tools.sweep import plan_sweep


@pytest.mark.parametrize(
    ("task", "settings", "told"),
    [
        (algorithms.Misused, ["task.flaw=shared"], "model.0.weight is in two optimizers"),
        (algorithms.NoPhase, ["task.flaw=no_phase"], "needs `forward(self, batch, phase=None)`"),
        (algorithms.Misused, ["task.flaw=endless", "train.epochs=1"], "not train.epochs"),
        (algorithms.Misused, ["task.flaw=rows"], "some has 3 for 12 examples"),
        (algorithms.Misused, ["task.flaw=pickle"], "data/own/generator is a Generator, which cannot be saved"),
        (algorithms.Misused, ["task.flaw=terms"], "needs count_items"),
        (algorithms.Misused, ["task.flaw=order"], "whole numbers from 0 to 47"),
        (algorithms.Misused, ["task.flaw=length"], "13 indices for epoch 1, but 12"),
        (algorithms.Misused, ["task.flaw=loader"], "returns a DataLoader"),
        (algorithms.Miscounted, [], "count_items gave 12 for loss/labelled"),
        (algorithms.GAN, ["log.trackers=[tensorbored]"], "but not tensorbored"),
        (algorithms.GAN, ["log.trackers=[aim]"], "aim is not installed"),
        (algorithms.GAN, ["run.branch_from=tests"], "is not a checkpoint folder"),
        (algorithms.GAN, ["eval.splits=[test]"], "there is no val/loss; did you mean test/loss"),
    ],
)
def test_bad_use_is_named_and_leaves_no_folder(task, settings, told, run):
    with pytest.raises(UserError) as error:
        here(run, task, *settings)
    assert told in str(error.value) and not run.exists()


def test_a_lazy_model_trains_and_loads(run):
    found = here(run, idioms.Lazy)
    assert load_task(run).model[0].weight.shape == (6, 4) and found["metrics"]["val/loss"] < curve(run, "val/loss")[0]


def test_what_the_training_data_leaves_on_the_task_is_there_wherever_it_is_used(run, tmp_path):
    found = here(run, idioms.FromTheData)
    assert evaluate_run(run)["val/loss"] == found["metrics"]["val/loss"]
    assert float((run / "scale").read_text()) == load_task(run).scale != 1
    assert len(plan_sweep([], words(idioms.FromTheData, f"run.dir={tmp_path / 'sweep'}", "seed=0,1"))) == 2
