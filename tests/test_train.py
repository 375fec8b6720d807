import json
import shutil

import pytest
import torch
from safetensors.torch import load_file

from template.models.mlp import MLP

from .launching import TOY, assert_close, command, curve, launcher, outcome, rows, script, start, summary, train
from .toy import Net
from accelerate_template import build_optimizer, load_config, save_model


def test_the_default_run_learns_and_writes_its_folder(run):
    result = train(run).ok()
    found = summary(run)
    assert found["metrics"]["val/accuracy"] >= 0.97 and found["metrics"]["val_ema/accuracy"] >= 0.97
    assert (found["status"], found["step"], found["val_count"]) == ("finished", 1000, round(1797 * 0.2))
    assert found["params"] == 65 * 128 + 129 * 128 + 129 * 10
    assert sorted(path.name for path in (run / "checkpoints").iterdir()) == ["step-1000", "step-500"]
    assert load_config([run / "config.yaml"]) == load_config(overrides=[f"run.dir={run}"])
    MLP(64, 10).load_state_dict(load_file(run / "model.safetensors"))
    assert result.err == "" and "\r" not in result.out


@pytest.mark.slow
def test_multi_cpu_is_two_processes_with_one_voice(run):
    result = command(*launcher("multi_cpu"), f"run.dir={run}", "train.steps=20").ok()
    assert summary(run)["world_size"] == 2 and result.out.count("run folder") == 1


def test_biases_and_norm_weights_do_not_decay():
    model = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.LayerNorm(2))
    optimizer = build_optimizer({"_target_": "torch.optim.AdamW", "weight_decay": 0.5}, model.parameters())
    assert [(len(group["params"]), group["weight_decay"]) for group in optimizer.param_groups] == [(1, 0.5), (3, 0)]


def test_clipping_and_the_ema_can_be_turned_off(run):
    train(run, TOY, "clip.mode=none", "ema.decay=null").ok()
    assert set(curve(run, "clip_threshold")) == {None} and not curve(run, "val_ema/loss")
    assert not (run / "ema.safetensors").exists()


def test_evaluation_is_outside_the_timer(run):
    train(run, TOY, "train.steps=2", "eval.every=1", "task.eval_seconds=0.5", "task.step_seconds=0.05").ok()
    found = summary(run)
    assert found["eval_seconds"] >= 2 and found["train_seconds"] >= 0.1
    assert found["train_seconds"] + found["eval_seconds"] <= found["wall_seconds"]


def test_how_often_a_run_looks_at_itself_changes_nothing(tmp_path):
    noisy = [TOY, "model.dropout=0.2", "task.augment=true"]
    train(tmp_path / "a", *noisy).ok()
    train(tmp_path / "b", *noisy, "eval.every=3", "log.every=7", "checkpoint.every=99", "log.profile=2").ok()
    assert outcome(tmp_path / "a")[0] == outcome(tmp_path / "b")[0]
    assert [row["step"] for row in rows(tmp_path / "b") if "lr" in row] == [7, 14, 21, 28, 35, 40]
    assert "aten::addmm" in (tmp_path / "b" / "trace.json").read_text()


@pytest.mark.parametrize("processes", [1, 2])
@pytest.mark.parametrize(
    ("mistake", "words"),
    [
        ("optim.learning_rate=1", "optim.lr"),
        ("--config=nowhere.yaml", "nowhere.yaml"),
        ("data.path=nowhere.csv", "nowhere.csv"),
        ("data.target=lable", "did you mean label"),
        ("optim.lr=-1", "optim"),
        ("checkpoint.best_metric=val/acuracy", "val/accuracy"),
    ],
)
def test_a_mistake_is_one_message_and_leaves_nothing(mistake, words, processes, run):
    train(run, mistake, processes=processes).refused(words)
    assert not run.exists()


def test_a_finished_run_reports_and_does_nothing_even_when_moved(run, tmp_path):
    train(tmp_path / "first", TOY).ok()
    shutil.move(tmp_path / "first", run)
    before = {path: path.stat().st_mtime_ns for path in run.rglob("*")}
    assert "finished" in train(run, TOY, "log.every=5").ok().out
    assert before == {path: path.stat().st_mtime_ns for path in run.rglob("*")}


def test_a_change_is_refused_with_both_values_unless_it_is_meant(run):
    train(run, TOY).ok()
    train(run, TOY, "train.steps=50", "seed=4").refused("train.steps: was 40, is now 50", "seed: was 0, is now 4")
    train(run, TOY, "train.steps=50", "run.allow_changes=true").ok()
    assert [row["step"] for row in rows(run)] == list(range(1, 51))
    train(run, f"--config={run / 'config.yaml'}", "seed=4").refused("seed")


def test_a_meant_change_never_costs_or_mislabels_the_result(run):
    train(run, TOY).ok()
    train(run, TOY, "optim.lr=0.5", "run.allow_changes=true").refused("no steps left")
    train(run, TOY, "train.steps=41", "ema.decay=null", "run.allow_changes=true").ok()
    assert "val_ema/loss" not in summary(run)["metrics"] and not (run / "ema.safetensors").exists()
    before = outcome(run)
    for kind in ("checkpoints", "best"):
        shutil.rmtree(run / kind)
    train(run, TOY, "train.steps=50", "run.allow_changes=true").refused("train.init_from")
    assert outcome(run) == before


def test_data_may_move_but_not_change(run, tmp_path):
    table = shutil.copy("data/digits.csv", tmp_path / "digits.csv")
    train(run, "train.steps=5", "run.time_limit=0.001").ok()
    train(run, "train.steps=5", "run.time_limit=0.001", f"data.path={table}").ok()
    table.write_text(table.read_text().replace(",16,", ",15,", 1))
    train(run, "train.steps=5", f"data.path={table}").refused("data.path: the content")


def test_a_folder_in_use_is_refused_and_a_killed_run_frees_it(run):
    settings = [TOY, "task.step_seconds=0.05", "train.steps=9999"]
    first = start(run, *settings).reach(run, 1)
    train(run, *settings).refused("in use")
    first.kill()
    train(run, *settings, "run.time_limit=0.001").ok()


def test_other_peoples_results_are_not_overwritten(run):
    run.mkdir()
    (run / "model.safetensors").write_text("mine")
    train(run, TOY).refused("model.safetensors")
    assert [path.read_text() for path in run.iterdir()] == ["mine"]


def test_a_new_run_can_start_from_anothers_weights(run, tmp_path):
    train(tmp_path / "first", TOY).ok()
    train(run, TOY, f"train.init_from={tmp_path / 'first'}", "optim.lr=0", "train.steps=1").ok()
    assert outcome(run)[0]["model.safetensors"] == outcome(tmp_path / "first")[0]["model.safetensors"]


def test_latest_and_best_are_separate_and_patience_ends_the_run(run):
    train(run, TOY, "checkpoint.best_mode=max", "train.patience=2", "checkpoint.keep=1").ok()
    assert (summary(run)["status"], summary(run)["step"], summary(run)["best"]["step"]) == ("finished", 30, 10)
    assert sorted(str(path.relative_to(run)) for path in run.glob("*/step-*")) == [
        "best/step-10",
        "checkpoints/step-30",
    ]


def test_wandb_goes_offline_by_itself_and_holds_one_whole_curve_after_a_resume(run):
    env = {"WANDB_MODE": None}
    train(run, TOY, "run.time_limit=0.001", env=env).ok()
    assert train(run, TOY, env=env).ok().err == ""
    # A segment's file is named for the run's id. Its folder also gets a number if two start in the same second.
    first, second = run.glob("wandb/offline-run-*/run-*.wandb")
    assert first.name == second.name
    latest = run / "wandb" / "latest-run"
    for key in ("train/loss", "val_ema/loss"):
        history = json.loads(command("wandb", "leet", "history", latest, "--keys", key, "--limit", 99).ok().out)
        assert [(row["_step"], row[key]) for row in history["rows"]] == [
            (r["step"], r[key]) for r in rows(run) if key in r
        ]
    told = json.loads(command("wandb", "leet", "summary", latest).ok().out)
    assert told["config"]["train"]["batch_size"] == 50

    script("eval.py", run, env=env).ok()
    evaluated = json.loads(command("wandb", "leet", "summary", latest).ok().out)
    assert evaluated["run_id"] != told["run_id"]
    assert told["run_id"].encode() in next(latest.glob("*.wandb")).read_bytes()  # as its group


@pytest.mark.parametrize(
    ("setting", "finding"),
    [
        ("optim.lr=1e-9", "did not halve"),
        ("task.flaw=unused", "never got a gradient: spare.bias, spare.weight"),
        ("task.nan_from=0", "is not finite"),
    ],
)
def test_the_overfit_check_says_what_it_finds(setting, finding, run):
    train(run, TOY, "train.overfit=true", setting).refused(finding, status=1)


def test_the_overfit_check_passes_a_sound_task_and_writes_nothing(run):
    assert "learns one batch" in train(run, "train.overfit=true").ok().out and not run.exists()


def test_eval_repeats_the_runs_numbers_for_each_kind_of_weights_on_any_layout(run):
    train(run, TOY, "checkpoint.best_mode=max").ok()
    for weights, key, index, processes in [("final", "val", -1, 3), ("ema", "val_ema", -1, 1), ("best", "val", 0, 1)]:
        found = json.loads(script("eval.py", run, "--weights", weights, processes=processes).ok().out)
        assert found[f"{key}/loss"] == pytest.approx(curve(run, f"{key}/loss")[index], rel=1e-6)
        assert found["val_count"] == summary(run)["val_count"]


def test_eval_of_a_stopped_run_uses_its_checkpoint_and_says_so(run):
    train(run, TOY, "run.time_limit=0.001", "eval.every=1").ok()
    result = script("eval.py", run, "--weights=ema").ok()
    assert json.loads(result.out)["val_ema/loss"] == curve(run, "val_ema/loss")[0] and "step-1" in result.err
    script("eval.py", run.parent).refused("not a run folder")


@pytest.mark.parametrize("damage", ["zeros", "gone"])
def test_damaged_final_weights_are_noticed_and_restored(damage, run):
    train(run, TOY).ok()
    before, file = outcome(run), run / "model.safetensors"
    file.write_bytes(file.read_bytes()[:-400] + bytes(400)) if damage == "zeros" else file.unlink()
    result = script("eval.py", run).ok()
    assert json.loads(result.out)["val/loss"] == curve(run, "val/loss")[-1] and "missing or damaged" in result.err
    assert "written again" in train(run, TOY).ok().err and outcome(run) == before


def test_another_batch_size_under_epochs_keeps_the_schedule_at_the_share_done(run):
    settings = [TOY, "train.epochs=4", "schedule.kind=linear", "schedule.warmup=0", "optim.lr=0.01"]
    for _ in range(3):
        train(run, *settings, "train.batch_size=29", "run.time_limit=0.001").ok()
    train(run, *settings, "train.batch_size=203", "run.allow_changes=true").ok()
    assert curve(run, "lr")[3:] == pytest.approx([0.01 * (1 - (87 + 203 * step) / 812) for step in range(4)])


@pytest.mark.parametrize("setting", ["train.batch_size=1e12", "train.epochs=1e308", "train.steps=1e18"])
def test_an_absurd_size_is_refused_before_a_folder_exists(setting, run):
    train(run, setting).refused(setting.partition("=")[0], "less than")
    assert not run.exists()


def test_export_writes_any_weights_in_any_dtype_and_overwrites_nothing(run, tmp_path):
    train(run, TOY).ok()
    script("export.py", run, "--weights=ema", "--dtype=bf16", "--output", output := tmp_path / "out").ok()
    expected = {key: each.bfloat16() for key, each in load_file(run / "ema.safetensors").items()}
    torch.testing.assert_close(load_file(output / "model.safetensors"), expected, rtol=0, atol=0)
    script("export.py", run, "--output", output).refused("exists")
    script("export.py", run, "--dtype=int4", "--output", tmp_path / "other").refused("--dtype")

    train(stopped := tmp_path / "stopped", TOY, "run.time_limit=0.001").ok()
    assert "step-1" in script("export.py", stopped, "--output", tmp_path / "early").ok().err
    assert load_file(tmp_path / "early" / "model.safetensors").keys() == expected.keys()
    assert sorted(path.name for path in tmp_path.iterdir()) == ["early", "out", "run", "stopped"]


def test_a_frozen_teacher_is_in_no_file_and_is_noticed_when_it_changes(run, tmp_path):
    save_model(Net(width=200), teacher := tmp_path / "teacher.safetensors")
    settings = [TOY, "task._target_=tests.toy.Distilled", f"task.teacher={teacher}"]
    train(run, *settings).ok()
    for limit in ("0.001", "null"):
        train(tmp_path / "fsdp", *settings, "distributed.fsdp=true", f"run.time_limit={limit}", processes=2).ok()
    assert_close(run, tmp_path / "fsdp")
    Net().load_state_dict(load_file(run / "ema.safetensors"))
    assert summary(run)["params"] == sum(each.numel() for each in Net().parameters())
    assert max(file.stat().st_size for file in run.rglob("*.safetensors")) < teacher.stat().st_size / 5
    script("eval.py", tmp_path / "fsdp", "distributed.fsdp=false").ok()

    train(tmp_path / "moving", *settings, "task.flaw=moving").refused("freeze_pretrained has changed")
    train(stopped := tmp_path / "stopped", *settings, "run.time_limit=0.001").ok()
    save_model(Net(width=200), teacher)
    train(stopped, *settings).refused("frozen pretrained weights have changed")
