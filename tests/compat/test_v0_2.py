"""What release 0.2.0 shipped, and the edits that its manual gave, still run."""

import json
import textwrap

import pytest
import torch

from tests import stand_ins
from tests.launching import ROOT, assert_close, curve, outcome, script, train
from tests.support import idioms
from tests.support.idioms import STEPS
from tests.support.launches import here, words
from tests.support.releases import something_to_predict

from accelerate_template import AverageMeter, UserError, load_config
from accelerate_template.task import build_task

RELEASE = ROOT / "tests" / "releases" / "v0_2"
TRAIN = (RELEASE / "scripts" / "train.py").read_text()
CLOSURE = """def closure():
    optimizer.zero_grad()
    for inputs in gradients.micro_batches(batch, optimizer):
        gradients.loss(model(inputs)).backward(gradients.weight)
    total, count = gradients.finish(run.news()).sums["loss"]
    return total / count

optimizer.step(closure)
"""


def old(name, *arguments, **options):
    return script(RELEASE.with_name("with_tasks_of.py"), "v0_2", RELEASE / "scripts" / name, *arguments, **options)


@pytest.mark.slow
@pytest.mark.parametrize("config", ["default", "image", "byol", "lm", "finetune", "sac", "flow"])
def test_its_scripts_and_tasks_train_what_todays_do(config, run, tmp_path):
    settings = [f"--config=configs/{config}.yaml", *getattr(stand_ins, config, stand_ins.default)(tmp_path)]
    settings += ["train.steps=4", "log.every=1", "eval.max_examples=20"]
    old("train.py", *settings, f"run.dir={run}", "run.time_limit=0.001").ok()
    old("train.py", *settings, f"run.dir={run}").ok()
    train(tmp_path / "today", *settings).ok()
    assert outcome(run) == outcome(tmp_path / "today")
    if config in ("default", "finetune"):
        assert json.loads(old("eval.py", run).ok().out)["val/loss"] == pytest.approx(curve(run, "val/loss")[-1])
        old("predict.py", run, something_to_predict(config, tmp_path), "--output", tmp_path / "out.csv").ok()
        old("export.py", run, "--output", tmp_path / "exported").ok()


@pytest.mark.slow
def test_its_other_scripts_run_and_its_loop_keeps_the_plain_sum(run, tmp_path):
    assert json.loads(old("plan.py").ok().out.splitlines()[-1])["params"] == 26122
    old("sweep.py", f"run.dir={run}", "train.steps=5", "seed=0").ok()
    assert "val/loss" in old("report.py", run).ok().out
    two = old("train.py", "train.steps=5", "distributed.overlap=true", f"run.dir={tmp_path / 'two'}", processes=2)
    assert "a plain sum" in two.ok().out
    assert_close(tmp_path / "two", run / "run", 1e-4)


@pytest.mark.slow
def test_its_closure_trains_as_a_plain_loop_does_on_two_processes_and_across_a_stop(run, tmp_path):
    source = TRAIN.replace(" " * 20 + "optimizer.step()\n", textwrap.indent(CLOSURE, " " * 20))
    (tmp_path / "edited.py").write_text(source)
    settings = words(idioms.WithClosure, "clip.mode=none", "train.steps=4", f"run.dir={run}")
    for limit in ("0.001", "null"):
        script(tmp_path / "edited.py", *settings, f"run.time_limit={limit}", processes=2).ok()

    task = build_task(load_config(overrides=settings))
    (optimizer,) = task.optimizers()

    def closure():
        optimizer.zero_grad()
        (loss := task.errors(batch).mean()).backward()
        return loss.detach()

    losses = []
    for batch in torch.utils.data.DataLoader(task.dataset("train"), idioms.BATCH):  # noqa: B007
        losses.append(optimizer.step(closure).item())
    assert curve(run) == pytest.approx(losses, rel=1e-6)


@pytest.mark.slow
def test_an_edit_to_the_step_reaches_training_and_the_overfit_check_on_any_layout(tmp_path):
    source = TRAIN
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
            tmp_path / "mild.py", *words(idioms.Base), f"run.dir={tmp_path / str(processes)}", processes=processes
        ).ok()
    here(tmp_path / "unedited", idioms.Base)
    one, two, unedited = (curve(tmp_path / name, "val/loss") for name in ("1", "2", "unedited"))
    assert one == pytest.approx(two, rel=1e-9) and one != pytest.approx(unedited, rel=1e-3)
    script(tmp_path / "wild.py", *words(idioms.Base, "train.overfit=true")).refused("did not halve", status=1)


def test_state_that_joins_by_keyword_is_resumed_unless_its_name_is_taken(run):
    def launch(name, *overrides):
        source = TRAIN.replace("ema, timer)", f"ema, timer, {name}=steps)")
        exec(source.replace("run.advance()", "run.advance(); steps.update(1)"), edited := {"steps": AverageMeter()})
        edited["train"](load_config(overrides=words(idioms.Base, f"run.dir={run}", *overrides)))
        return edited["steps"].count

    with pytest.raises(UserError, match="already hold a 'data'"):
        launch("data")
    assert not run.exists()
    assert launch("mine", "run.time_limit=0.001") < STEPS
    assert launch("mine") == STEPS
