"""What works in a hand-written loop works here, or the run says why not."""

import json
import random
import re
import shutil
import signal
import textwrap

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import load_file

import train as train_py

from ..launching import ROOT, curve, outcome, script, summary, train
from . import habits
from .habits import LIKE_A_PLAIN_LOOP, SETTINGS, STEPS, plain_loop
from accelerate_template import AverageMeter, RunError, UserError, evaluate_run, load_config, load_task
from accelerate_template.task import build_task
from accelerate_template.tools.sweep import plan_sweep


def words(habit, *more):
    return [f"task._target_={habit.__module__}.{habit.__name__}", *SETTINGS, *more]


def here(run, habit, *more):
    """In this process, which is quicker than a launch."""
    return train_py.train(load_config(overrides=words(habit, *more, f"run.dir={run}")))


def assert_like_a_plain_loop(run):
    state, average = plain_loop(build_task(load_config([run / "config.yaml"])))
    trained = load_task(run).train()
    torch.testing.assert_close(trained.state_dict(), state, rtol=1e-8, atol=1e-9)
    torch.testing.assert_close(dict(load_task(run, "ema").train().named_parameters()), average, rtol=1e-8, atol=1e-9)


@pytest.mark.parametrize("habit", LIKE_A_PLAIN_LOOP)
def test_a_habit_trains_as_in_a_plain_loop_and_eval_repeats_it(habit, run, capsys):
    found = here(run, habit, "train.micro_batch_size=5")
    assert capsys.readouterr().err == ""
    assert_like_a_plain_loop(run)
    for weights, key in [("final", "val/loss"), ("ema", "val_ema/loss")]:
        assert evaluate_run(run, weights)[key] == pytest.approx(found["metrics"][key], rel=1e-12)
    assert evaluate_run(run, "best")["val/loss"] == pytest.approx(found["best"]["value"], rel=1e-12)


@pytest.fixture(scope="module")
def on_two(tmp_path_factory):
    """Each habit on two processes: unbroken, and killed in a step and run again. All share a few launches."""
    folder, chosen = (
        tmp_path_factory.mktemp("habits"),
        [*LIKE_A_PLAIN_LOOP, habits.Noisy, habits.Lazy, habits.Switching],
    )

    def launch(name, habit_list, **env):
        runs = [
            words(each, "train.micro_batch_size=4", f"run.dir={folder / name / each.__name__}") for each in habit_list
        ]
        return script("tests/system/many.py", json.dumps(runs), processes=2, env=env)

    launch("unbroken", chosen).ok()
    for habit in chosen:
        assert -signal.SIGKILL in launch("killed", [habit], KILL_AT="11").statuses
    launch("killed", chosen).ok()
    return folder


@pytest.mark.slow
def test_habits_hold_on_two_processes_and_across_a_kill(on_two, tmp_path):
    for habit in LIKE_A_PLAIN_LOOP:
        assert_like_a_plain_loop(on_two / "unbroken" / habit.__name__)
    for run in (on_two / "unbroken").iterdir():
        assert outcome(on_two / "killed" / run.name) == outcome(run), run.name
        assert json.loads((on_two / "killed" / run.name / "launches.jsonl").read_text().splitlines()[1])["step"] >= 6
    for habit in (habits.Noisy, habits.Lazy, habits.Switching):
        here(one := tmp_path / habit.__name__, habit)
        assert curve(one, "val/loss") == pytest.approx(curve(on_two / "unbroken" / one.name, "val/loss"), rel=1e-9)


@settings(max_examples=25)
@given(
    widths=st.lists(st.integers(3, 9), min_size=1, max_size=3),
    optimizer=st.sampled_from(["SGD", "Adam", "AdamW", "RMSprop", "Adagrad", "NAdam", "RAdam", "Adamax"]),
    chosen=st.sets(st.sampled_from(["spectral", "batch_norm", "unfreeze", "step_lr", "hook", "unused"]), max_size=4),
    seed=st.integers(0, 99),
)
def test_any_model_optimizer_and_habits_give_a_plain_loops_weights(widths, optimizer, chosen, seed, tmp_path_factory):
    run = tmp_path_factory.mktemp("drawn")
    drawn = [f"task.widths={widths}", f"task.optimizer={optimizer}", f"task.habits={sorted(chosen)}", f"seed={seed}"]
    for limit in ("0.001", "null"):
        here(run, habits.Drawn, *drawn, "eval.every=8", "checkpoint.every=99", f"run.time_limit={limit}")
    state, _ = plain_loop(build_task(load_config([run / "config.yaml"])))
    torch.testing.assert_close(load_task(run).state_dict(), state, rtol=1e-6, atol=1e-6)


def test_a_ramp_reaches_the_ema_and_eval(run):
    expected = {"weight": (STEPS - 1) / STEPS, "step": STEPS}
    metrics = here(run, habits.Ramp)["metrics"]
    for found in (metrics, evaluate_run(run) | evaluate_run(run, "ema")):
        for prefix in ("val", "val_ema"):
            assert {name: found[f"{prefix}/{name}"] for name in expected} == expected
            assert found[f"{prefix}/is_ema"] == (prefix == "val_ema")


@pytest.mark.parametrize("habit", [habits.Noisy, habits.Switching, habits.OwnTrain, habits.SplitOnce])
def test_how_often_a_run_evaluates_changes_no_bit(habit, tmp_path):
    for every in (1, 99):
        here(tmp_path / str(every), habit, f"eval.every={every}")
    assert outcome(tmp_path / "1")[0] == outcome(tmp_path / "99")[0]
    assert evaluate_run(tmp_path / "1")["val/loss"] == curve(tmp_path / "1", "val/loss")[-1]


def test_a_curriculum_is_the_same_with_workers_and_after_a_resume(tmp_path):
    here(tmp_path / "unbroken", habits.Curriculum)
    assert train(tmp_path / "resumed", *words(habits.Curriculum), env={"KILL_AT": "11"}).statuses == [-9]
    train(tmp_path / "resumed", *words(habits.Curriculum, "data.workers=2")).ok()
    assert outcome(tmp_path / "resumed") == outcome(tmp_path / "unbroken")


def test_a_branch_scales_the_tasks_own_schedule_and_can_turn_ours_off(tmp_path):
    here(tmp_path / "own", habits.Halving, "checkpoint.keep_every=6")
    here(tmp_path / "lower", habits.Halving, f"run.branch_from={tmp_path}/own/checkpoints/step-6", "optim.lr=0.001")
    assert curve(tmp_path / "lower", "lr")[6:] == pytest.approx([0.001 * 0.5 ** (n // 4) for n in range(6, STEPS)])
    here(tmp_path / "cosine", habits.Base, "schedule.kind=cosine", "checkpoint.keep_every=6")
    here(tmp_path / "off", habits.Base, f"run.branch_from={tmp_path}/cosine/checkpoints/step-6")
    assert set(curve(tmp_path / "off", "lr")[6:]) == {0.05}


def test_the_early_try_of_evaluate_knows_a_metric_of_the_ema_alone(run):
    endless = ["train.steps=100000000", "eval.every=100000000", "run.time_limit=0.001"]
    assert (
        here(run, habits.Faulty, "task.fault=none", "checkpoint.best_metric=val_ema/of_the_ema", *endless)["step"] == 1
    )


def test_an_optimizer_with_eval_is_evaluated_and_exported_there(run):
    found = here(run, habits.Switching)
    task = build_task(load_config([run / "config.yaml"]))
    (optimizer,) = task.optimizers()
    task.optimizers = lambda: [optimizer]
    optimizer.train()
    plain_loop(task)
    optimizer.eval()
    torch.testing.assert_close(load_file(run / "model.safetensors"), task.model.state_dict())
    assert found["metrics"]["val/bias"] == pytest.approx(task.model[-1].bias.item())
    assert evaluate_run(run, "best")["val/loss"] == found["best"]["value"]


def test_a_lazy_model_trains_and_loads(run):
    found = here(run, habits.Lazy)
    assert load_task(run).model[0].weight.shape == (6, 4) and found["metrics"]["val/loss"] < curve(run, "val/loss")[0]


def test_the_tasks_extra_state_stays_out_of_the_final_weights(run):
    here(run, habits.ExtraState)
    assert {key.split("/")[0] for key in load_file(run / "model.safetensors")} == {
        "0.weight",
        "0.bias",
        "0._extra_state",
    }


def test_an_own_scheduler_is_named_and_the_logged_rate_is_the_one_used(tmp_path, capsys):
    here(tmp_path / "overwritten", habits.Scheduler, "schedule.kind=constant", "schedule.warmup=0")
    assert capsys.readouterr().err.count("schedule.kind=none") == 1
    assert len(set(curve(tmp_path / "overwritten", "lr"))) == 1
    here(tmp_path / "own", habits.Scheduler)
    task, expected = build_task(load_config(overrides=words(habits.Scheduler))), []
    for _ in task.optimizers() * STEPS:
        expected.append(task.scheduler.get_last_lr()[0])
        task.optimizer.step(), task.scheduler.step()
    assert curve(tmp_path / "own", "lr") == expected


@pytest.mark.parametrize(("kind", "after"), [("constant", [1] * 12), ("linear", [1 - n / 12 for n in range(12)])])
def test_more_schedules(kind, after, run):
    here(run, habits.Base, f"schedule.kind={kind}", "schedule.warmup=4")
    assert curve(run, "lr") == pytest.approx([0.05 * share for share in [0.25, 0.5, 0.75, 1, *after]])


def test_a_group_that_comes_later_follows_the_schedule(run):
    config = load_config(
        overrides=words(habits.LaterGroup, "schedule.kind=linear", "schedule.warmup=0", f"run.dir={run}")
    )
    train_py.train(config)
    groups = json.loads((run / "checkpoints" / f"step-{STEPS}" / "state.json").read_text())["state"]["optimizers"]
    assert [group["lr"] for group in groups["Adam-0"]["param_groups"]] == pytest.approx([0.05 / STEPS, 0.01 / STEPS])


def test_decay_all_is_plain_torchs_weight_decay(tmp_path):
    here(tmp_path / "ours", habits.Unfreezing, "train.decay_all=true", "optim.weight_decay=0.1")
    task = build_task(load_config(overrides=words(habits.Unfreezing)))
    task.optimizers = lambda: [torch.optim.AdamW(task.parameters(), 0.05, weight_decay=0.1)]
    torch.testing.assert_close(load_task(tmp_path / "ours").state_dict(), plain_loop(task)[0])


def test_recomputing_updates_buffers_once_and_changes_no_weight(tmp_path):
    for flag in ("true", "false"):
        found = here(tmp_path / flag, habits.Normed, f"distributed.activation_checkpointing={flag}")
        assert found["metrics"]["val/updates"] == STEPS
    assert outcome(tmp_path / "true") == outcome(tmp_path / "false")


def test_batch_norm_never_gets_a_last_batch_of_one(run):
    assert here(run, habits.Normed, "train.epochs=1")["metrics"]["val/updates"] == 5


def test_a_batch_larger_than_an_epoch_is_the_epoch(run, capsys):
    assert here(run, habits.Base, "train.epochs=7", "train.batch_size=1000")["step"] == 7
    assert "all 48 examples" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("habit", "told"),
    [
        (habits.Resting, "model trains in eval mode, so its dropout is off"),
        (habits.Half, "small updates vanish in weights that are bf16"),
        (habits.OwnGenerator, "the train dataset has its own generator"),
        (habits.LateScheduler, "checkpoints will not bring back self.scheduler"),
        (habits.SecondOptimizer, "checkpoints will not bring back self.second"),
        (habits.Appending, "forward adds to self.errors_seen"),
        (habits.Centring, "evaluation changes the buffer centre"),
    ],
)
def test_a_surprise_is_told(habit, told, run, capsys):
    assert np.isfinite(here(run, habit)["metrics"]["val_ema/loss"])
    assert "".join(capsys.readouterr()).count(told) == 1


def test_a_run_with_nothing_to_learn_from_fails(tmp_path):
    with pytest.raises(RunError, match="no step had anything to learn from"):
        here(tmp_path / "unlabelled", habits.Unlabelled)
    assert summary(tmp_path / "unlabelled")["status"] == "failed"
    with pytest.raises(UserError, match="does not depend on any parameter"):
        here(tmp_path / "detached", habits.Detached)
    assert not (tmp_path / "detached").exists()


def test_steps_without_a_gradient_do_not_pull_autoclip_to_zero(run):
    here(run, habits.Mostly, "clip.mode=auto", "train.steps=60", "eval.every=99")
    norms = [norm for norm in curve(run, "grad_norm") if norm]
    assert len(norms) == 15 and curve(run, "clip_threshold")[-1] == np.percentile(norms, 10)


@pytest.mark.parametrize(("name", "choose", "is_told"), [("mAP", max, 0), ("brier_score", min, 0), ("vibe", min, 1)])
def test_the_best_goes_by_the_name_or_the_run_says_which_way(name, choose, is_told, run, capsys):
    assert here(run, habits.Scores, f"checkpoint.best_metric=val/{name}")["best"]["value"] == choose(
        curve(run, f"val/{name}")
    )
    assert capsys.readouterr().err.count("lowest value counts as best. Set checkpoint.best_mode") == is_told


def test_best_ema_is_the_best_checkpoints_average(run, capsys):
    best = here(run, habits.Base, "checkpoint.best_metric=val_ema/loss", "checkpoint.best_mode=max")["best"]
    assert best["step"] < STEPS and evaluate_run(run, "best-ema")["val_ema/loss"] == best["value"]
    assert "val/loss" in evaluate_run(run, "best") and "best-ema" in capsys.readouterr().err


def test_the_ema_of_a_spectral_norm_keeps_unit_vectors(run):
    found = here(run, habits.Spectral, "train.steps=100", "ema.decay=0.99", "eval.every=100", "checkpoint.every=100")
    vectors = [each for key, each in load_file(run / "ema.safetensors").items() if key.endswith(("_u", "_v"))]
    assert [each.norm().item() for each in vectors] == pytest.approx([1] * 16) and found["status"] == "finished"


def test_a_half_precision_metric_is_summed_in_full_precision(run):
    train(run, *words(habits.Wide, "train.precision=fp16")).ok()
    assert summary(run)["metrics"]["val/level"] == summary(run)["metrics"]["train/level"] == 1


def test_a_parameter_that_differs_between_processes_is_named(run):
    assert train(run, *words(habits.InitFromData), processes=2).ok().err.count("in the parameter model.2.bias") == 1


def test_the_trial_batch_is_in_no_evaluation(run):
    here(run, habits.Appending)
    assert {*curve(run, "val/seen"), evaluate_run(run)["val/seen"]} == {habits.ROWS}


def test_what_the_training_data_leaves_on_the_task_is_there_wherever_it_is_used(run, tmp_path):
    found = here(run, habits.FromTheData)
    assert evaluate_run(run)["val/loss"] == found["metrics"]["val/loss"]
    assert float((run / "scale").read_text()) == load_task(run).scale != 1
    assert len(plan_sweep([], words(habits.FromTheData, f"run.dir={tmp_path / 'sweep'}", "seed=0,1"))) == 2


def test_a_schedulers_changed_argument_wins_in_a_branch(run, tmp_path, capsys):
    here(run, habits.Decaying, "checkpoint.keep_every=3")
    here(branch := tmp_path / "branch", habits.Decaying, f"run.branch_from={run}/checkpoints/step-3", "task.gamma=0.9")
    assert curve(branch, "lr")[3:] == pytest.approx([0.05 * 0.5 * 0.9 ** (n // 2 - 1) for n in range(3, STEPS)])
    assert "has another gamma" in capsys.readouterr().err
    here(again := tmp_path / "again", habits.Decaying, f"run.branch_from={run}/checkpoints/step-3")
    assert outcome(again)[0] == outcome(run)[0] and capsys.readouterr().err == ""


def test_any_checkpoint_can_be_scored_but_is_no_run_dir(run):
    here(run, habits.Base, "checkpoint.keep_every=3")
    checkpoint = run / "checkpoints" / "step-6"
    assert evaluate_run(checkpoint)["val/loss"] == curve(run, "val/loss")[1]
    assert evaluate_run(checkpoint, "ema")["val_ema/loss"] == curve(run, "val_ema/loss")[1]
    assert not (run / "evaluations.jsonl").exists()  # which the report takes for the run's own scores
    with pytest.raises(UserError, match="is a checkpoint.*run.branch_from"):
        here(checkpoint, habits.Base)
    with pytest.raises(UserError, match="is a run"):
        plan_sweep([str(run / "config.yaml")], ["seed=0,1"])


def test_a_run_out_of_patience_says_so(run):
    here(run, habits.Base, "train.patience=1", "checkpoint.best_metric=val/loss", "checkpoint.best_mode=max")
    with pytest.raises(UserError, match="raise train.patience"):
        train_py.train(load_config([run / "config.yaml"], ["train.steps=500", "run.allow_changes=true"]))


def test_extra_state_that_went_with_the_checkpoints_is_missed_aloud(run, capsys):
    here(run, habits.ExtraState)
    shutil.rmtree(run / "checkpoints")
    assert load_task(run) and "extra state" in capsys.readouterr().err


def test_a_buffer_that_differs_between_processes_is_named(run):
    assert train(run, *words(habits.Tally), processes=2).ok().err.count("in the buffer seen,") == 1


@pytest.mark.parametrize(
    ("habit", "told"),
    [
        (habits.Penalty, "takes a gradient itself"),
        (habits.Outside, "outside the task's forward and evaluate"),
        (habits.LaterModule, "was added during training"),
    ],
)
def test_what_fsdp_cannot_do_is_refused_by_name(habit, told, run):
    train(run, *words(habit, "distributed.fsdp=true"), processes=2).refused(told, "FSDP")
    assert run.exists() == (habit is habits.LaterModule)  # which had a checkpoint by then


@pytest.mark.parametrize("habit", [habits.Unfreezing, habits.Scheduler, habits.ExtraState])
def test_habits_hold_under_fsdp(habit, run):
    for limit in ("0.001", "null"):
        train(run, *words(habit, "distributed.fsdp=true", f"run.time_limit={limit}"), processes=2).ok()
    assert_like_a_plain_loop(run)


@pytest.mark.parametrize(
    ("fault", "told"), [("evaluate", "vector must be one number"), ("state", "handle is a object")]
)
def test_a_fault_shows_after_the_first_step_and_leaves_nothing(fault, told, run, capsys):
    endless = ["train.steps=100000000", "eval.every=100000000", "checkpoint.every=100000000"]
    with pytest.raises(UserError, match=told):
        here(run, habits.Faulty, f"task.fault={fault}", *endless)
    assert not run.exists() and "step 1 " not in capsys.readouterr().out


def test_evaluate_is_not_tried_when_the_first_evaluation_is_near(run, capsys):
    here(run, habits.Faulty, "task.fault=none", "checkpoint.best_metric=val/one", "eval.every=1", "ema.decay=null")
    assert capsys.readouterr().out.count("evaluating\n") == STEPS


@pytest.mark.parametrize("habit", [habits.Popping, habits.Penalty])
def test_the_overfit_check_gives_each_step_a_fresh_batch(habit, run):
    assert here(run, habit, "train.overfit=true", "train.batch_size=3")["status"] == "passed" and not run.exists()


def test_the_manuals_closure_trains_as_a_plain_loop_does_on_two_processes_and_across_a_stop(run, tmp_path):
    edit = re.search(r"(?s)def closure.*?step\(closure\)\n", (ROOT / "docs" / "the-step.md").read_text("utf-8"))[0]
    source = (ROOT / "train.py").read_text().replace(" " * 20 + "optimizer.step()\n", textwrap.indent(edit, " " * 20))
    (tmp_path / "edited.py").write_text(source)
    settings = words(habits.WithClosure, "clip.mode=none", "train.steps=4", f"run.dir={run}")
    for limit in ("0.001", "null"):
        script(tmp_path / "edited.py", *settings, f"run.time_limit={limit}", processes=2).ok()

    task = build_task(load_config(overrides=settings))
    (optimizer,) = task.optimizers()

    def closure():
        optimizer.zero_grad()
        (loss := task.errors(batch).mean()).backward()
        return loss.detach()

    losses = []
    for batch in torch.utils.data.DataLoader(task.dataset("train"), habits.BATCH):  # noqa: B007
        losses.append(optimizer.step(closure).item())
    assert curve(run) == pytest.approx(losses, rel=1e-6)


def test_an_edit_to_the_step_reaches_training_and_the_overfit_check_on_any_layout(tmp_path):
    source = (ROOT / "train.py").read_text()
    penalty = """
                    (slope,) = torch.autograd.grad(loss, x, create_graph=True)
                    loss = loss + slope.square().sum() * 0.1
                    loss.backward(gradients.weight)"""
    noise = """                    for parameter in task.parameters():
                        parameter.grad += torch.randn_like(parameter) * NOISE
                    optimizer.step()
"""
    source = source.replace("\n                    loss.backward(gradients.weight)", penalty)
    source = source.replace("                    optimizer.step()\n", noise)
    source = source.replace(
        "with accelerator.autocast():", "x = inputs['x'].requires_grad_()\n" + " " * 20 + "if True:"
    )
    for name, level in [("mild", 0.01), ("wild", 1000)]:
        (tmp_path / f"{name}.py").write_text(f"import torch\nNOISE = {level}\n{source}")
    for processes in (1, 2):
        script(
            tmp_path / "mild.py", *words(habits.Base), f"run.dir={tmp_path / str(processes)}", processes=processes
        ).ok()
    here(tmp_path / "unedited", habits.Base)
    one, two, unedited = (curve(tmp_path / name, "val/loss") for name in ("1", "2", "unedited"))
    assert one == pytest.approx(two, rel=1e-9) and one != pytest.approx(unedited, rel=1e-3)
    script(tmp_path / "wild.py", *words(habits.Base, "train.overfit=true")).refused("did not halve", status=1)


def test_state_that_joins_by_keyword_is_resumed_unless_its_name_is_taken(run):
    def launch(name, *overrides):
        source = (ROOT / "train.py").read_text().replace("ema, timer)", f"ema, timer, {name}=steps)")
        exec(source.replace("run.advance()", "run.advance(); steps.update(1)"), edited := {"steps": AverageMeter()})
        edited["train"](load_config(overrides=words(habits.Base, f"run.dir={run}", *overrides)))
        return edited["steps"].count

    with pytest.raises(UserError, match="already hold a 'data'"):
        launch("data")
    assert not run.exists()
    assert launch("mine", "run.time_limit=0.001") < STEPS
    assert launch("mine") == STEPS


def test_train_can_be_called_again_and_leaves_the_caller_as_it_was(tmp_path):
    def handlers_and_draws():
        handlers = [signal.getsignal(each) for each in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1)]
        return handlers, random.random(), np.random.rand(), torch.rand(()).item()

    def seed():
        random.seed(5), np.random.seed(5), torch.manual_seed(5)

    seed()
    expected = handlers_and_draws()
    seed()
    first = here(tmp_path / "a", habits.Noisy)
    with pytest.raises(UserError):
        here(tmp_path / "b", habits.Detached)
    second = here(tmp_path / "b", habits.Noisy, "train.steps=5", "seed=1")
    load_task(tmp_path / "a")
    assert handlers_and_draws() == expected
    assert first == summary(tmp_path / "a") == here(tmp_path / "a", habits.Noisy) and second["step"] == 5
    train(tmp_path / "alone", *words(habits.Noisy, "train.steps=5", "seed=1")).ok()
    assert outcome(tmp_path / "b") == outcome(tmp_path / "alone")
    with pytest.raises(UserError, match="train.precision is bf16, but this process has already used fp32"):
        here(tmp_path / "c", habits.Base, "train.precision=bf16")
