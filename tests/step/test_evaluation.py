import pytest
from sklearn.metrics import roc_auc_score
from torch.utils.data import default_collate

import train as train_py
from tests.launching import ROOT, curve, outcome, rows, script, train
from tests.support import algorithms, idioms
from tests.support.idioms import STEPS
from tests.support.launches import here, words

from accelerate_template import evaluate_run, load_config, load_task


def test_a_ramp_reaches_the_ema_and_eval(run):
    expected = {"weight": (STEPS - 1) / STEPS, "step": STEPS}
    metrics = here(run, idioms.Ramp)["metrics"]
    for found in (metrics, evaluate_run(run) | evaluate_run(run, "ema")):
        for prefix in ("val", "val_ema"):
            assert {name: found[f"{prefix}/{name}"] for name in expected} == expected
            assert found[f"{prefix}/is_ema"] == (prefix == "val_ema")


@pytest.mark.slow
@pytest.mark.parametrize("idiom", [idioms.Noisy, idioms.Switching, idioms.OwnTrain, idioms.SplitOnce])
def test_how_often_a_run_evaluates_changes_no_bit(idiom, tmp_path):
    for every in (1, 99):
        here(tmp_path / str(every), idiom, f"eval.every={every}")
    assert outcome(tmp_path / "1")[0] == outcome(tmp_path / "99")[0]
    assert evaluate_run(tmp_path / "1")["val/loss"] == curve(tmp_path / "1", "val/loss")[-1]


def test_the_early_try_of_evaluate_knows_a_metric_of_the_ema_alone(run):
    endless = ["train.steps=100000000", "eval.every=100000000", "run.time_limit=0.001"]
    assert (
        here(run, idioms.Faulty, "task.fault=none", "checkpoint.best_metric=val_ema/of_the_ema", *endless)["step"] == 1
    )


@pytest.mark.parametrize(("name", "choose", "is_told"), [("mAP", max, 0), ("brier_score", min, 0), ("vibe", min, 1)])
def test_the_best_goes_by_the_name_or_the_run_says_which_way(name, choose, is_told, run, capsys):
    assert here(run, idioms.Scores, f"checkpoint.best_metric=val/{name}")["best"]["value"] == choose(
        curve(run, f"val/{name}")
    )
    assert capsys.readouterr().err.count("lowest value counts as best. Set checkpoint.best_mode") == is_told


def test_the_trial_batch_is_in_no_evaluation(run):
    here(run, idioms.Appending)
    assert {*curve(run, "val/seen"), evaluate_run(run)["val/seen"]} == {idioms.ROWS}


def test_evaluate_is_not_tried_when_the_first_evaluation_is_near(run, capsys):
    here(run, idioms.Faulty, "task.fault=none", "checkpoint.best_metric=val/one", "eval.every=1", "ema.decay=null")
    assert capsys.readouterr().out.count("evaluating\n") == STEPS


@pytest.mark.slow
def test_a_collected_auroc_is_scikit_learns_on_each_split(run):
    train(run, *words(algorithms.Ranked, "eval.splits=[val,other]", "eval.batch_size=9"), processes=2).ok()
    for weights, suffix in [("final", ""), ("ema", "_ema")]:
        task = load_task(run, weights)
        for split, count in [("val", 37), ("other", 21)]:
            x = default_collate(task.dataset(split))["x"]
            expected = roc_auc_score(x[:, 0] > 0, task.model(x).detach()[:, 0])
            assert curve(run, f"{split}{suffix}/auroc")[-1] == pytest.approx(expected, rel=1e-12)
            assert curve(run, f"{split}{suffix}/rows")[-1] == count
    found = script("eval.py", run, "--split", "other", processes=3).ok().json()
    assert found["other/auroc"] == curve(run, "other/auroc")[-1] and found["other_count"] == 21


def test_a_cap_is_a_fixed_sample_until_the_last_evaluation_and_the_best_is_of_its_like(run):
    found = here(
        run, algorithms.Ranked, "eval.max_examples=10", "checkpoint.best_metric=val/rows", "checkpoint.best_mode=max"
    )
    assert curve(run, "val/rows") == [10] * 5 + [37] and len(set(curve(run, "val/sum")[:-1])) == 1
    assert curve(run, "val/sum")[0] != sum(range(10)) and (found["best"]["value"], found["best"]["step"]) == (10, 3)


def test_a_run_that_patience_ends_is_evaluated_whole(run):
    patience = ["train.patience=1", "checkpoint.best_metric=val/rows", "checkpoint.best_mode=max"]
    assert here(run, algorithms.Ranked, "eval.max_examples=10", *patience)["step"] == 6
    assert curve(run, "val/rows") == [10, 37]


@pytest.mark.slow
def test_the_test_split_of_the_default_task(run, tmp_path):
    with open("data/digits.csv") as file:
        (tmp_path / "test.csv").write_text("".join(file.readlines()[:51]))
    train(run, "train.steps=20", "eval.splits=[val,test]").refused("data.test_path")
    train(run, "train.steps=20", "eval.splits=[val,test]", f"data.test_path={tmp_path / 'test.csv'}").ok()
    found = evaluate_run(run, split="test")
    assert found["test/loss"] == curve(run, "test/loss")[-1] and found["test_count"] == 50
    assert found["test/loss"] == evaluate_run(run, overrides=[f"data.path={tmp_path / 'test.csv'}"])["val/loss"]


@pytest.mark.slow
def test_training_without_validation(run, tmp_path):
    here(run, idioms.Ramp, "eval.splits=[]")
    here(tmp_path / "with", idioms.Ramp)
    assert outcome(run)[0] == outcome(tmp_path / "with")[0] and not (run / "best").exists()
    assert not [key for row in rows(run) for key in row if key.startswith("val")]
    assert "Ranked by the last train/loss" in script("report.py", run).ok().out


@pytest.mark.slow
def test_a_rate_falls_on_a_plateau_alike_on_all_processes_and_across_a_kill(run):
    assert -9 in train(run, *words(algorithms.Plateau), processes=2, env={"KILL_AT": "13"}).statuses
    train(run, *words(algorithms.Plateau), processes=2).ok()
    assert curve(run, "lr") == [0.05] * 9 + [0.025] * 6 + [0.0125]  # no gain after the first evaluation, at step 3


@pytest.mark.slow
@pytest.mark.parametrize("how", ["branch", "resume"])
def test_the_best_score_and_patience_belong_to_their_data(how, run, tmp_path):
    def launch(folder, data, *more):
        settings = [f"data.val_path={data}", "eval.every=5", "train.patience=3", "checkpoint.keep_every=10", *more]
        return train_py.train(load_config(overrides=[*settings, f"run.dir={folder}"]))

    header, *lines = (ROOT / "data/digits.csv").read_text().splitlines()[:100]
    shifted = [f"{line[:-1]}{(int(line[-1]) + 1) % 10}" for line in lines]
    (tmp_path / "wrong.csv").write_text("\n".join([header, *shifted]))
    easy = launch(run, "data/digits.csv", "train.steps=20")["best"]["value"]
    goes_on = [f"run.branch_from={run}/checkpoints/step-20"] if how == "branch" else ["run.allow_changes=true"]
    folder = tmp_path / "branch" if how == "branch" else run
    best = launch(folder, tmp_path / "wrong.csv", "train.steps=40", *goes_on)["best"]
    assert (
        best["step"] > 20
        and best["value"] == pytest.approx(evaluate_run(folder, "best")["val/loss"])
        and best["value"] > easy
    )
