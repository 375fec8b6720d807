"""People edit train.py. Each obvious edit is either right, or stops at the first step with a message."""

import re
import signal
import sys
import textwrap

import pytest
import torch

from tests.launching import ROOT, TOY, Job, curve, rows, script, summary
from tests.support import algorithms, edits, idioms
from tests.support.idioms import BATCH, STEPS
from tests.support.launches import assert_like_a_plain_loop, here, words

from accelerate_template import AverageMeter, RunError, UserError, load_config, load_task
from accelerate_template.task import build_task

SOURCE = (ROOT / "train.py").read_text()
PENALTY, NOISE, CLOSURE = re.findall(r"(?s)```text\n(.*?)```", (ROOT / "docs" / "the-step.md").read_text("utf-8"))[:3]


def edited(old, new):
    """Replaces train.py's lines from the one that starts with `old`, or with `FIRST ... LAST` several."""
    first, _, last = map(re.escape, old.partition(" ... "))
    found = re.search(rf"(?m)^( +){first}" + (rf"(?s:.*?){last}" if last else "") + ".*\n", SOURCE)
    return f"import torch\n{SOURCE[: found.start()]}{textwrap.indent(new.rstrip(), found[1])}\n{SOURCE[found.end() :]}"


def run_here(source, run, idiom, *more, **names):
    exec(source, names)
    return names["train"](load_config(overrides=words(idiom, "train.micro_batch_size=5", f"run.dir={run}", *more)))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("loss.backward()", "accelerator.backward(loss)"),
        ("optimizer.zero_grad()", "task.zero_grad()"),
        ("loss.backward()", "(2 * loss - loss).backward()"),
        ("loss.backward()", "(loss / 2).backward(retain_graph=True); loss *= 0.5; loss.backward()"),
        ("metrics = model(inputs)", "metrics = task(inputs)"),
        ("with accelerator.autocast():", "if True:"),  # which does nothing in fp32
        ("if run.can_update:", "if True:"),
        ("if run.has_updated:", "if True:"),
        ("threshold = clipper.clip_gradients", "threshold = clipper.clip_gradients()"),
        ("run.log(", "pass"),
        ("timer.start()", "pass"),
        ("run.count_step()", "pass"),
        ("if run.evaluation_is_due(): ... run.evaluate()", "pass"),
        ("run.evaluate()", "pass"),
        ("return run.finish()", "pass"),
    ],
)
def test_an_edit_that_is_right(old, new, run, capsys):
    run_here(edited(old, new), run, idioms.Ramp)
    assert capsys.readouterr().err == "" and len(curve(run, "val/loss")) == 6 and summary(run)["train_seconds"] > 0
    assert_like_a_plain_loop(run)


@pytest.mark.parametrize(
    ("old", "new", "told"),
    [
        ("adjust_lr(progress.tick)", "pass", "did not call adjust_lr"),
        ("task.before_step(", "pass", "did not call task.before_step"),
        ("optimizer.zero_grad()", "pass", "did not call optimizer.zero_grad"),
        ("loss = run.loss(", "loss = metrics['loss'].total", r"needs `loss = run.loss\(metrics\)`"),
        ("loss.backward()", "pass", r"and then `loss.backward\(\)`"),
        ("loss.backward()", "torch.autograd.backward(loss)", r"and then `loss.backward\(\)`"),
        ("loss.backward()", "loss.backward(); optimizer.step()", "after the last micro-batch"),
        ("loss.backward()", "loss.backward(); optimizer.zero_grad()", "would drop earlier micro-batches"),
        ("loss.backward()", "loss.backward(); break", "after the last micro-batch|must run to its end"),
        ("threshold = clipper.clip_gradients", "threshold = None", "did not call clip_gradients"),
        (
            "threshold = clipper ... optimizer.step()",
            "optimizer.step()\nthreshold = clipper.clip_gradients()",
            "after optimizer.step",
        ),
        ("optimizer.step()", "optimizer.zero_grad(); optimizer.step()", "just before optimizer.step"),
        ("optimizer.step()", "pass", "did not call optimizer.step"),
        ("ema.update(", "pass", "did not call ema.update"),
        ("task.after_step(", "pass", "did not call task.after_step"),
        ("for optimizer, clipper in zip ... run.log(", "pass", "did not call run.micro_batches"),
    ],
)
def test_an_edit_that_is_refused_in_the_first_step(old, new, told, run):
    with pytest.raises(UserError, match=told):
        run_here(edited(old, new), run, idioms.WithBothHooks, "schedule.kind=cosine")
    assert not run.exists()


@pytest.mark.slow
def test_evaluation_counts_as_training_only_without_exclude_from_timer(tmp_path):
    settings = ["train.steps=1", "ema.decay=null", "task.eval_seconds=0.3", f"run.dir={tmp_path}"]
    exec(edited("with exclude_from_timer(timer):", "if True:"), names := {})
    found = names["train"](load_config(["tests/toy.yaml"], settings))
    assert found["train_seconds"] >= found["eval_seconds"] >= 0.3


def test_a_task_with_phases_must_be_called_through_the_runs_model(run):
    with pytest.raises(UserError, match="did not call run.model"):
        run_here(edited("metrics = model(inputs)", "metrics = task(inputs)"), run, algorithms.GAN)


@pytest.mark.slow
def test_autocast_is_missed_where_it_matters(run, tmp_path):
    (tmp_path / "edited.py").write_text(edited("with accelerator.autocast():", "if True:"))
    script(tmp_path / "edited.py", TOY, "train.precision=bf16", f"run.dir={run}").refused("accelerator.autocast")


def test_a_backward_pass_of_ones_own_is_plain_in_a_batch_that_is_not_split(run, tmp_path):
    own = "loss.backward(); task.model[0].bias.sum().backward()"
    run_here(edited("loss.backward()", own), run, idioms.Base, "train.micro_batch_size=null")
    run_here(edited("loss.backward()", "(loss + task.model[0].bias.sum()).backward()"), tmp_path / "sum", idioms.Base)
    assert curve(run) == pytest.approx(curve(tmp_path / "sum"), rel=1e-9)


@pytest.mark.parametrize("line", ["optimizer.zero_grad()", "optimizer.step()", "ema.update("])
def test_an_edit_before_a_resume_is_checked_too(line, run):
    run_here(SOURCE, run, idioms.Base, "run.time_limit=1e-9")
    for _ in range(2):
        with pytest.raises(UserError, match=line.rstrip("()")):
            run_here(edited(line, "pass"), run, idioms.Base)
    run_here(SOURCE, run, idioms.Base)
    assert_like_a_plain_loop(run)


def test_a_call_that_comes_every_few_steps_is_not_missed_in_a_resume(run):
    source = edited("ema.update(", "if progress.step % 4 == 0:\n    ema.update(progress.done)")
    for step in (1, 2, 3):
        assert run_here(source, run, idioms.Base, "run.time_limit=1e-9")["step"] == step


@pytest.mark.slow
@pytest.mark.parametrize(
    ("line", "step"), [("run.count_step()", 3), ("if run.evaluation_is_due():", 4), ("adjust_lr(progress.tick)", 4)]
)
def test_leaving_the_loop_early_saves_a_run_that_goes_on(line, step, run):
    source = edited(line, f"if progress.step == {step}:\n    break\n{line}")
    assert run_here(source, run, idioms.Ramp)["step"] == 4 and summary(run)["status"] == "stopped"
    assert (run / "checkpoints" / "step-4").exists()
    here(run, idioms.Ramp, "train.micro_batch_size=5")
    assert_like_a_plain_loop(run)


def test_state_that_joins_by_keyword_is_resumed_unless_its_name_is_taken(run):
    def launch(name, *more):
        source = SOURCE.replace("ema, timer)", f"ema, timer, {name}=steps)")
        source = source.replace("run.log(", "steps.update(1); run.log(steps=steps.count, ")
        run_here(source, run, idioms.Base, *more, steps=(steps := AverageMeter()))
        return steps.count

    with pytest.raises(UserError, match="already hold a 'data'"):
        launch("data")
    assert launch("mine", "run.time_limit=0.001") < STEPS == launch("mine")
    assert curve(run, "train/steps") == list(range(1, STEPS + 1))


def on_two_with_overlap(source, folder, idiom, *more):
    (folder / "edited.py").write_text(source)
    settings = words(idiom, "distributed.overlap=true", "train.micro_batch_size=4", f"run.dir={folder / 'two'}", *more)
    for limit in ("0.001", "null"):
        result = script(folder / "edited.py", *settings, f"run.time_limit={limit}", processes=2).ok()
    assert "summed by torch's DDP" in result.out
    return folder / "two"


@pytest.mark.slow
def test_the_manuals_penalty_is_that_of_a_plain_loop_with_a_token_mean(tmp_path):
    source = edited("with accelerator.autocast(): ... loss.backward()", PENALTY)
    two = on_two_with_overlap(source, tmp_path, edits.Edited)
    task = build_task(load_config(overrides=words(edits.Edited)))
    forward = task.forward

    def with_penalty(batch):
        total, count = forward(batch | {"x": (x := batch["x"].requires_grad_())})["loss"]
        return {"loss": (total + 0.1 * torch.autograd.grad(total, x, create_graph=True)[0].square().sum(), count)}

    task.forward = with_penalty
    torch.testing.assert_close(load_task(two).state_dict(), idioms.plain_loop(task)[0], rtol=1e-8, atol=1e-9)


@pytest.mark.slow
def test_an_edit_reaches_the_overfit_check(run):
    source = edited("optimizer.step()", f"{NOISE.replace('0.01', '1000')}optimizer.step()")
    with pytest.raises(RunError, match="did not halve"):
        run_here(source, run, idioms.Base, "train.overfit=true")


@pytest.mark.slow
def test_the_manuals_noise_is_the_same_on_any_layout(run, tmp_path):
    source = edited("optimizer.step()", f"{NOISE}optimizer.step()")
    two = on_two_with_overlap(source, tmp_path, idioms.Base)
    run_here(source, run, idioms.Base)
    here(tmp_path / "unedited", idioms.Base)
    assert curve(two) == pytest.approx(curve(run), rel=1e-9) != curve(tmp_path / "unedited")


@pytest.mark.slow
def test_the_manuals_closure_is_that_of_a_plain_loop(tmp_path):
    settings = ["clip.mode=none", "train.steps=4"]
    two = on_two_with_overlap(edited("optimizer.step()", CLOSURE), tmp_path, idioms.WithClosure, *settings)
    task = build_task(load_config(overrides=words(idioms.WithClosure, *settings)))
    (optimizer,) = task.optimizers()

    def closure():
        optimizer.zero_grad()
        (loss := task.errors(batch).mean()).backward()
        return loss.detach()

    losses = []
    for batch in torch.utils.data.DataLoader(task.dataset("train"), BATCH):  # noqa: B007
        losses.append(optimizer.step(closure).item())
    assert curve(two) == pytest.approx(losses, rel=1e-6)


@pytest.mark.slow
def test_a_loop_with_the_fewest_calls_still_stops_on_a_signal(run, tmp_path):
    (tmp_path / "edited.py").write_text(edited("run.count_step() ... run.evaluate()", "pass"))
    job = Job(tmp_path / "edited.py", TOY, "train.steps=99999", f"run.dir={run}", processes=2).reach(run, 3)
    job.family()[1].send_signal(signal.SIGTERM)
    job.wait().ok()
    assert (summary(run)["status"], summary(run)["step"]) == ("stopped", rows(run)[-1]["step"])


@pytest.mark.slow
def test_the_users_bug_shows_their_line_and_reaches_pdb(run, tmp_path):
    (tmp_path / "mine.py").write_text(
        "from tests.toy import Net\n"
        "def broken():\n    return Net(width=None + 1)\n"
        "class Paused(Net):\n    def forward(self, x):\n        breakpoint()\n        return super().forward(x)\n"
    )
    settings, env = ["train.py", TOY, f"run.dir={run}"], {"PYTHONPATH": str(tmp_path)}

    def typing(keys, *arguments):
        shell = ["bash", "-c", 'printf "$0" | "$@"', keys, sys.executable, *arguments]
        return Job(*shell, processes=None, env=env).wait()

    plain = typing("", *settings, "model._target_=mine.broken")
    assert 'mine.py", line 3, in broken' in plain.err and "TypeError" in plain.err and plain.statuses != [0]
    debugged = typing("c\\nq\\nq\\n", "-m", "pdb", *settings, "model._target_=mine.broken")
    assert "post mortem" in debugged.out and "mine.py(3)broken()" in debugged.out
    assert "(Pdb) torch.Size([50, 4])" in typing("p x.shape\\nq\\n", *settings, "model._target_=mine.Paused").out
