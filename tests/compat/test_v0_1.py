"""What release 0.1.0 shipped still runs, and what each release stored still opens."""

import json

import pytest

from tests import stand_ins
from tests.launching import curve, script
from tests.support.releases import RELEASE, TRAIN, something_to_predict

from accelerate_template import load_config, load_config_from_yaml
from accelerate_template.compat.v0_1.batches import NEW_KEYS
from accelerate_template.config.loading import flatten

WITH_ITS_TASKS = [RELEASE.with_name("with_tasks_of.py"), "v0_1"]


def old(name, *words, **options):
    return script(*WITH_ITS_TASKS, RELEASE / "scripts" / name, *words, **options)


def settings_of(config, folder):
    stand_in = getattr(stand_ins, config, stand_ins.default)
    return [f"--config=configs/{config}.yaml", *stand_in(folder), "train.steps=12", "log.every=3", "eval.every=6"]


def curves(run):
    return {key: curve(run, key) for key in ("train/loss", "grad_norm", "lr", "val/loss", "val_ema/loss")}


def assert_released_numbers(run, config):
    tolerance = 1e-2 if config == "byol" else 2e-3  # the release's own BYOL differs by 0.3% between processors
    for key, expected in json.loads((RELEASE / "curves.json").read_text())[config].items():
        assert curves(run)[key] == pytest.approx(expected, rel=tolerance), key


@pytest.mark.slow
@pytest.mark.parametrize("config", ["default", "image", "byol", "lm", "finetune"])
def test_the_released_scripts_and_tasks_give_the_releases_numbers(config, run, tmp_path):
    settings = settings_of(config, tmp_path)
    old("train.py", *settings, f"run.dir={run}", "run.time_limit=0.001").ok()
    old("train.py", *settings, f"run.dir={run}").ok()
    assert_released_numbers(run, config)
    assert json.loads(old("eval.py", run).ok().out)["val/loss"] == pytest.approx(curve(run, "val/loss")[-1])
    if config != "byol":
        old("predict.py", run, something_to_predict(config, tmp_path), "--output", tmp_path / "out.csv").ok()
        assert "prediction" in (tmp_path / "out.csv").read_text()

    script(*WITH_ITS_TASKS, TRAIN["today's"], *settings, f"run.dir={tmp_path / 'today'}").ok()
    assert_released_numbers(tmp_path / "today", config)


@pytest.mark.slow
def test_the_released_sweep_report_and_overfit_check_run(run, tmp_path):
    old("sweep.py", "--jobs=2", f"run.dir={run}", "train.steps=5", "optim.lr=1e-5,1e-2").ok()
    table = old("report.py", run, "--html", tmp_path / "page.html").ok().out.split("\n\n")[1]
    assert [line.split()[1] for line in table.splitlines()] == ["optim.lr", "0.01", "1e-05"]
    assert "val/loss against step" in (tmp_path / "page.html").read_text("utf-8")
    assert "learns one batch" in old("train.py", "train.overfit=true").ok().out


def test_the_released_loop_trains_the_same_on_two_processes(run, tmp_path):
    old("train.py", *settings_of("default", tmp_path), f"run.dir={run}", processes=2).ok()
    assert_released_numbers(run, "default")


@pytest.mark.parametrize(
    ("settings", "name"),
    [
        (["schedule.kind=none"], "schedule.kind=none"),
        (["eval.splits=[]"], "eval.splits"),
        (["train.decay_all=true"], "train.decay_all"),
        (["checkpoint.keep_every=5"], "checkpoint.keep_every"),
        (["task._target_=tests.support.algorithms.GAN", "data.path=null"], "phases (judge, forger)"),
        (["task._target_=tests.support.algorithms.Online", "data.path=null"], "data without a length"),
    ],
)
def test_the_released_loop_refuses_what_it_would_ignore(settings, name, run):
    old("train.py", *settings, f"run.dir={run}").refused("release 0.1", name)
    assert not run.exists()


def test_every_key_that_the_released_loop_ignores_is_among_those_it_refuses():
    released = flatten(load_config_from_yaml(RELEASE / "runs" / "one-stopped" / "config.yaml"))
    today = flatten(load_config([RELEASE / "runs" / "one-stopped" / "config.yaml"]).model_dump())
    assert {key: today[key] for key in today.keys() - released} == NEW_KEYS
