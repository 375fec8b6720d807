"""Splits, whole-split metrics, pictures and trackers; kept checkpoints and branches."""

import io
import json

import pytest
import torch
from PIL import Image
from sklearn.metrics import roc_auc_score
from torch.utils.data import default_collate

from ..launching import TOY, command, curve, outcome, rows, script, summary, train
from . import algorithms, habits
from .habits import STEPS
from .test_habits import here, words
from accelerate_template import UserError, evaluate_run, load_config, load_task


def test_a_collected_auroc_is_scikit_learns_on_each_split(run):
    train(run, *words(algorithms.Ranked, "eval.splits=[val,other]", "eval.batch_size=9"), processes=2).ok()
    for weights, suffix in [("final", ""), ("ema", "_ema")]:
        task = load_task(run, weights)
        for split, count in [("val", 37), ("other", 21)]:
            x = default_collate(task.dataset(split))["x"]
            expected = roc_auc_score(x[:, 0] > 0, task.model(x).detach()[:, 0])
            assert curve(run, f"{split}{suffix}/auroc")[-1] == pytest.approx(expected, rel=1e-12)
            assert curve(run, f"{split}{suffix}/rows")[-1] == count
    found = json.loads(script("eval.py", run, "--split", "other", processes=3).ok().out)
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


def test_the_test_split_of_the_default_task(run, tmp_path):
    with open("data/digits.csv") as file:
        (tmp_path / "test.csv").write_text("".join(file.readlines()[:51]))
    train(run, "train.steps=20", "eval.splits=[val,test]").refused("data.test_path")
    train(run, "train.steps=20", "eval.splits=[val,test]", f"data.test_path={tmp_path / 'test.csv'}").ok()
    found = evaluate_run(run, split="test")
    assert found["test/loss"] == curve(run, "test/loss")[-1] and found["test_count"] == 50
    assert found["test/loss"] == evaluate_run(run, overrides=[f"data.path={tmp_path / 'test.csv'}"])["val/loss"]


def test_training_without_validation(run, tmp_path):
    here(run, habits.Ramp, "eval.splits=[]")
    here(tmp_path / "with", habits.Ramp)
    assert outcome(run)[0] == outcome(tmp_path / "with")[0] and not (run / "best").exists()
    assert not [key for row in rows(run) for key in row if key.startswith("val")]
    assert "Ranked by the last train/loss" in script("report.py", run).ok().out


def test_a_rate_falls_on_a_plateau_alike_on_all_processes_and_across_a_kill(run):
    assert -9 in train(run, *words(algorithms.Plateau), processes=2, env={"KILL_AT": "13"}).statuses
    train(run, *words(algorithms.Plateau), processes=2).ok()
    assert curve(run, "lr") == [0.05] * 9 + [0.025] * 6 + [0.0125]  # no gain after the first evaluation, at step 3


def test_pictures_and_text_reach_the_folder_tensorboard_and_the_report_across_a_kill(run, tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    settings = words(
        algorithms.Drawing, "log.trackers=[tensorboard]", "checkpoint.every=6", "checkpoint.best_metric=null"
    )
    assert train(run, *settings, env={"KILL_AT": "11"}).statuses == [-9]
    assert train(run, *settings).ok().err == ""
    steps = [3, 6, 9, 12, 15, 16]
    assert [Image.open(run / f"media/val_ema/picture/step-{n}.png").getpixel((0, 0)) - 100 for n in steps] == steps
    assert Image.open(run / "media/val/plot/step-3.png").format == "PNG"
    assert [file.read_text() for file in run.glob("media/val/*/words/step-9.txt")] == ["<b>step 9"]

    (folder,) = (run / "tensorboard").iterdir()
    events = EventAccumulator(str(folder), {"images": 0, "scalars": 0}, purge_orphaned_data=False).Reload()
    for key in ("train/loss", "val_ema/loss"):
        assert [(each.step, each.value) for each in events.Scalars(key)] == [
            (row["step"], pytest.approx(row[key])) for row in rows(run) if key in row
        ]
    pictures = [(each.step, Image.open(io.BytesIO(each.encoded_image_string))) for each in events.Images("val/picture")]
    assert [(step, picture.getpixel((1, 1))[0]) for step, picture in pictures] == [(n, n) for n in steps]
    assert [each.step for each in events.Tensors("val/../words/text_summary")] == steps

    script("report.py", run, "--html", tmp_path / "page.html").ok()
    page = (tmp_path / "page.html").read_text("utf-8")
    assert page.count("data:image/png") == 4 and "&lt;b&gt;step 16" in page and "<b>" not in page


def test_a_tasks_own_wandb_log_loses_none_of_our_rows(run):
    train(run, *words(algorithms.Drawing), env={"WANDB_MODE": "offline", "OWN_LOG": "1"}).ok()

    def history(*keys):
        words = ["wandb", "leet", "history", run / "wandb" / "latest-run", "--keys", ",".join(keys), "--limit", 999]
        return [[row.get(key) for key in keys] for row in json.loads(command(*words).ok().out)["rows"]]

    assert [row for row in history("step", "train/loss") if row[1]] == [
        [row["step"], row["train/loss"]] for row in rows(run)
    ]
    assert len(history("mine")) == 3 * STEPS
    assert len(list(run.glob("wandb/latest-run/files/media/images/val/picture*.png"))) == 6


def test_kept_checkpoints_are_never_removed(run):
    settings = ["checkpoint.every=3", "checkpoint.keep=1"]
    here(run, habits.Base, *settings, "checkpoint.keep_every=5", "train.steps=12")
    here(run, habits.Base, *settings, "run.allow_changes=true")
    assert sorted(int(path.name[5:]) for path in (run / "checkpoints").iterdir()) == [5, 10, STEPS]


def test_a_checkpoint_by_wall_time_is_agreed_on_by_all_processes(run):
    settings = ["checkpoint.every=999", "checkpoint.keep=99", "checkpoint.every_time=0.25s", "task.step_seconds=0.05"]
    train(run, TOY, *settings, "distributed.fsdp=true", processes=2).ok()
    assert 5 <= len(list((run / "checkpoints").iterdir())) < 40


@pytest.mark.parametrize("processes", [1, 2])
def test_a_branch_with_unchanged_settings_ends_with_its_parents_bits(processes, run, tmp_path):
    settings, parent = [TOY, "model.dropout=0.2", "task.augment=true", "checkpoint.keep_every=20"], tmp_path / "parent"
    train(parent, *settings, processes=processes).ok()
    before = {path: path.stat().st_mtime_ns for path in parent.rglob("*")}
    branch = f"run.branch_from={parent / 'checkpoints' / 'step-20'}"
    for limit in ("0.001", "null"):
        train(run, *settings, branch, f"run.time_limit={limit}", processes=processes).ok()
    assert outcome(run) == outcome(parent) and summary(run)["best"] == summary(parent)["best"]
    assert summary(run)["branched_from"] == str(parent / "checkpoints" / "step-20")
    train(parent, *settings, branch).refused("choose a new run.dir")
    assert before == {path: path.stat().st_mtime_ns for path in parent.rglob("*")}


def test_a_cooldown_from_a_constant_run_is_the_run_that_planned_it(run, tmp_path):
    here(tmp_path / "long", habits.Base, "schedule.kind=constant", "schedule.warmup=2", "checkpoint.keep_every=6")
    cooldown = ["schedule.kind=wsd", "schedule.warmup=2", "train.steps=12", "schedule.decay=0.5"]
    checkpoint = tmp_path / "long" / "checkpoints" / "step-6"
    found = here(run, habits.Base, *cooldown, f"run.branch_from={checkpoint}")
    here(tmp_path / "planned", habits.Base, *cooldown)
    assert outcome(run) == outcome(tmp_path / "planned")
    assert evaluate_run(run, "best")["val/loss"] == found["best"]["value"]
    with pytest.raises(UserError, match="no steps left"):
        here(tmp_path / "short", habits.Base, "train.steps=6", f"run.branch_from={checkpoint}")


def test_a_branch_takes_a_new_rate_and_init_from_takes_only_the_weights(run, tmp_path):
    here(parent := tmp_path / "parent", habits.Unfreezing, "checkpoint.keep_every=6")
    here(tmp_path / "six", habits.Unfreezing, f"run.branch_from={parent}/checkpoints/step-6", "optim.lr=0")
    found = here(run, habits.Unfreezing, f"train.init_from={parent}/checkpoints/step-6", "optim.lr=0", "train.steps=1")
    torch.testing.assert_close(load_task(run).state_dict(), load_task(tmp_path / "six").state_dict())
    assert found["step"] == 1 and found["metrics"]["val/loss"] == curve(parent, "val/loss")[1]
    assert load_config([run / "config.yaml"]).run.branch_from is None
