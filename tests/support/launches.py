"""Ways to launch the tests' own tasks."""

import json

import torch

import train as train_py
from tests.launching import TOY, script
from tests.support.idioms import SETTINGS, plain_loop

from accelerate_template import load_config, load_task
from accelerate_template.task import build_task


def many(processes, *runs, **env):
    return script("tests/support/many.py", json.dumps(runs), processes=processes, env=env)


def task(name):
    return f"task._target_=tests.support.awkward.{name}"


def words(idiom, *more):
    return [f"task._target_={idiom.__module__}.{idiom.__name__}", *SETTINGS, *more]


def train_here(run, *settings, files=()):
    return train_py.train(load_config(files, [*settings, f"run.dir={run}"]))


def here(run, idiom, *more):
    """In this process, which is quicker than a launch."""
    return train_py.train(load_config(overrides=words(idiom, *more, f"run.dir={run}")))


def assert_like_a_plain_loop(run):
    state, average = plain_loop(build_task(load_config([run / "config.yaml"])))
    trained = load_task(run).train()
    torch.testing.assert_close(trained.state_dict(), state, rtol=1e-8, atol=1e-9)
    torch.testing.assert_close(dict(load_task(run, "ema").train().named_parameters()), average, rtol=1e-8, atol=1e-9)


def program(folder, name, text):
    (folder / name).write_text(text)
    (folder / name).chmod(0o755)
    return folder / name


FSDP = "distributed.fsdp=true"


def as_if_large(*argv, **options):
    return script("tests/support/as_if_large.py", *argv, **options)


ENDLESS = [TOY, "train.steps=100000", "task.step_seconds=0.01", "data.workers=1", "checkpoint.every=99999"]
