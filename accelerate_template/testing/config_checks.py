"""Checks a project's own configs: that they resume exactly and train the same on other processes, also on its GPUs.

`python -m accelerate_template.testing.config_checks [train.py's arguments]` is `make check-gpu`.
"""

import importlib.util
import json
import os
import re
import shutil
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import pytest
import torch

from ..config.command_line import parse_command_line
from ..config.loading import secret_overrides
from ..log.launches import read_launches
from ..model.modules import is_batch_norm
from ..step.trained import load_task
from ..store.records import read_run
from .launching import Result, curve, outcome, rows, script, start, summary, train

QUIET = ["log.every=1", "wandb.mode=disabled"]
ON_CPU = [*QUIET, "train.precision=fp32", "train.compile=false"]
FEWEST_STEPS, MOST_STEPS, SECONDS_TO_LEARN = 5, 300, 15.0
NOT_DOWNLOADED = "offline mode is enabled|couldn't connect|cannot find the requested files"
OUT_OF_REACH = rf"error: .*(no such file|{NOT_DOWNLOADED}|No module named '[^.]*').*"
GATHERS = "`gather` sees one micro-batch"
IF_MEANT = "If this is meant, set `depends_on_layout = True` in the task."


def check_exactness(folder: Path, settings: Sequence[str]) -> None:
    """Fails, with the likely cause, unless train.py with these arguments is exact. It runs in a new folder."""
    probe = train(folder / "probe", *settings, *ON_CPU, f"train.steps={FEWEST_STEPS}")
    if missing := re.search(OUT_OF_REACH, probe.err):
        pytest.skip(missing[0])
    probe.ok()
    steps = _steps_in(float(os.environ.get("SECONDS_A_RUN", 4)), folder / "probe", MOST_STEPS)
    longer = [*settings, *ON_CPU, f"train.steps={steps}", f"eval.every={steps // 2}"]
    if problem := _resume_problem(folder, longer, steps):
        pytest.fail(problem)
    check_evaluation(folder / "unbroken", _secrets_of(settings))
    task = load_task(folder / "unbroken", overrides=_secrets_of(settings))
    if not task.depends_on_layout:
        few = [*settings, *ON_CPU, f"train.steps={FEWEST_STEPS}"]  # a longer run would amplify the rounding
        check_layout(folder, few, micro_batch_size=max(2, task.config.train.batch_size // 5))
        if _losses(folder / "one") != _losses(folder / "probe"):  # it has dropout
            check_noise(folder, few, task.config.train.batch_size)


def _secrets_of(settings: Sequence[str]) -> list[str]:
    return secret_overrides(parse_command_line(None, settings))


def check_evaluation(run: Path, secrets: Sequence[str] = ()) -> None:
    logged = summary(run)["metrics"]
    if any(key.startswith("val/") for key in logged):
        again = json.loads(script("eval.py", run, *secrets).ok().out)
        for key in again.keys() & logged.keys():
            if again[key] != pytest.approx(logged[key], rel=1e-5):
                pytest.fail(f"eval.py finds another {key}, so evaluation depends on state that the weights lack.")


def check_layout(folder: Path, settings: Sequence[str], micro_batch_size: int) -> None:
    def without_dropout(name: str, *more: str, processes: int = 1) -> Result:
        return train(folder / name, *settings, *more, processes=processes, env={"WITHOUT_DROPOUT": "1"}).ok()

    without_dropout("one")
    told = without_dropout("spread", f"train.micro_batch_size={micro_batch_size}", processes=2).err
    if GATHERS in told:  # such a loss is free of the processes only
        shutil.rmtree(folder / "spread")
        without_dropout("spread", processes=2)
    one, spread = (load_task(folder / name, overrides=_secrets_of(settings)) for name in ("one", "spread"))
    norms = {type(module).__name__ for module in one.modules() if is_batch_norm(module)}
    for key in [key for key in summary(folder / "one")["metrics"] if key.endswith("/loss")]:
        if curve(folder / "spread", key) != pytest.approx(curve(folder / "one", key), rel=1e-4, abs=1e-5):
            cause = " and ".join(norms) or "noise drawn in forward or collate, or a wrong count: Mean takes a sum"
            pytest.fail(
                f"{key} changes with the processes and the micro-batch size. The likely cause is {cause}. {IF_MEANT}"
            )
    for name, buffer in one.named_buffers():
        ours, theirs = buffer.to_dense().double(), spread.get_buffer(name).to_dense().double()
        if ours.shape != theirs.shape or not ours.allclose(theirs, rtol=1e-3, atol=1e-3, equal_nan=True):
            pytest.fail(
                f"The buffer {name} changes with the processes and the micro-batch size: each forward pass sees only "
                f"a part of the batch. Update it from `gather`, or in after_step. {IF_MEANT}"
            )


def check_noise(folder: Path, settings: Sequence[str], batch_size: int) -> None:
    """With dropout on, two processes must train as one does that takes the same halves of each batch."""
    halves = [
        *settings,
        f"train.batch_size={batch_size + batch_size % 2}",
        f"train.micro_batch_size={(batch_size + 1) // 2}",
    ]
    if GATHERS in train(folder / "halves", *halves).ok().err:
        return
    train(folder / "two", *halves, processes=2).ok()
    if _largest_gap(folder / "halves", folder / "two", "train/") > 1e-4:
        pytest.fail(f"With dropout, the loss changes with the processes at the same micro-batch size. {IF_MEANT}")


def _losses(run: Path) -> list[list[float]]:
    return [curve(run, key) for key in summary(run)["metrics"] if key.endswith("/loss")]


def _steps_in(seconds: float, probe: Path, most: int) -> int:
    """Returns how many steps take about that long, by a short run's last ones."""
    times = curve(probe, "train_seconds")
    step_time = (times[-1] - times[0]) / max(1, len(times) - 1)
    return int(min(most, max(FEWEST_STEPS, seconds / max(step_time, 1e-6))))


def _resume_problem(folder: Path, settings: Sequence[str], steps: int, **options: Any) -> str:
    """Trains an unbroken run, and one that goes on from checkpoints at several places. Says how they differ."""
    every = max(1, steps // 4) | 1  # odd, so that it seldom falls on the end of an epoch or a rollout
    settings = [*settings, f"checkpoint.keep_every={every}"]
    train(unbroken := folder / "unbroken", *settings, **options).ok()
    resumed = folder / "resumed"
    for _ in range(2):  # a launch makes at least one step
        train(resumed, *settings, "run.time_limit=0.001", **options).ok()
    train(resumed, *settings, **options).ok()
    difference = _first_difference(unbroken, resumed)
    for step in range(every, summary(unbroken)["step"], every) if not difference else ():
        branch = folder / f"from-{step}"
        train(
            branch, *settings, f"run.branch_from={unbroken}/checkpoints/step-{step}", "train.patience=null", **options
        ).ok()
        if difference := _first_difference(unbroken, branch):
            difference = f"{difference}, after a resume from step {step}"
            break
    if not difference:
        return ""
    train(folder / "again", *settings, **options).ok()
    if again := _first_difference(unbroken, folder / "again"):
        return (
            f"Two unbroken runs differ, {again}, so there is unseeded randomness. Draw from the global generators of "
            "torch, numpy or random, not from default_rng(), the clock or the order of a set."
        )
    return (
        f"A resumed run differs, {difference}, so the task has state that checkpoints lack. Keep it in a buffer, in "
        "extra state or in the training data's state_dict, or work it out from `done` in before_step."
    )


def _first_difference(run: Path, other: Path) -> str:
    (weights, lines), (their_weights, their_lines) = outcome(run), outcome(other)
    for ours, theirs in zip(lines, their_lines, strict=False):
        if keys := [key for key in ours | theirs if ours.get(key) != theirs.get(key)]:
            return f"first at step {ours['step']} in {keys[0]}"
    return "" if weights == their_weights else "in the final weights"


def check_devices(folder: Path, settings: Sequence[str]) -> Iterator[tuple[str, bool, str]]:
    """Gives each check's name, whether it passed, and what it found. Without a GPU, it uses two CPU processes."""
    cards = torch.cuda.device_count()
    on_device = {"env": {"ACCELERATE_USE_CPU": "false" if cards else "true"}}
    settings = [*settings, *QUIET, "train.patience=null"]

    def run(name: str, *more: str, **options: Any) -> Path:
        start(folder / name, *settings, *more, **(on_device | options)).wait(1800).ok()
        return folder / name

    steps = max(20, _steps_in(SECONDS_TO_LEARN, run("probe", f"train.steps={FEWEST_STEPS}"), 1000))
    launch, learnt = read_launches(folder / "probe")[0], run("learning", f"train.steps={steps}")
    device = f"{max(1, cards)} x {launch['device_name']} ({launch['device']})"
    yield "device", True, f"{device}, {launch['precision']}, torch {torch.__version__}"
    yield "learns", *_has_learnt(learnt)

    steps = max(FEWEST_STEPS, min(40, steps // 8))
    problem = _resume_problem(
        folder, [*settings, f"train.steps={steps}", "train.deterministic=true"], steps, **on_device
    )
    yield "resumes", not problem, problem or f"the same bits, from several places in {steps} steps"

    if importlib.util.find_spec("..chat", __package__) and importlib.util.find_spec("transformers"):
        sampling = importlib.import_module("..chat.sampling_check", __package__)
        is_ok, found = sampling.check_sampling(torch.device("cuda" if cards else "cpu"))
        yield "samples", is_ok, found
    if cards == 1:
        return
    exact = [f"train.steps={FEWEST_STEPS}", "train.precision=fp32", "train.tf32=false", "distributed.reduce_dtype=fp32"]
    env = on_device["env"] | {"WITHOUT_DROPOUT": "1"}
    one = run("one", *exact, env=env)
    depends_on_layout = load_task(one, overrides=_secrets_of(settings)).depends_on_layout
    layouts = {
        "DDP": (["distributed.overlap=true"], 1e-3),
        "FSDP": (["distributed.fsdp=true"], 1e-3),
        "FSDP in bf16": (["distributed.fsdp=true", "train.precision=bf16"], 0.1),
    }
    for name, (more, tolerance) in layouts.items():
        try:
            gap = _largest_gap(one, run(name, *exact, *more, processes=cards or 2, env=env))
            found = f"on {cards or 2} processes, the loss is within {gap:.1g} of one's"
            found += "; the task depends on the processes" if depends_on_layout else ""
            yield name, gap < tolerance or depends_on_layout, found
        except AssertionError as error:
            yield name, False, _last_error(error)


def _has_learnt(run: Path) -> tuple[bool, str]:
    """Losses that work against each other, or that follow a policy, need not fall. They must be finite."""
    key = next(key for key in rows(run)[0] if key.startswith("train/") and key.endswith("/loss"))
    losses = [loss for loss in curve(run, key) if loss is not None]
    tenth = max(1, len(losses) // 10)
    first, last = sum(losses[:tenth]) / tenth, sum(losses[-tenth:]) / tenth
    must_fall = key == "train/loss" and not read_run(run)[0].train.rollouts and "train/reward" not in rows(run)[0]
    found = f"{key} from {first:.4g} to {last:.4g} in {summary(run)['step']} steps"
    if memory := curve(run, "memory/peak_gib"):
        found += f", {memory[-1]:.2f} GiB"
    return len(losses) > len(rows(run)) / 2 and (last < first or not must_fall), found


def _largest_gap(run: Path, other: Path, prefix: str = "") -> float:
    keys = [key for key in summary(run)["metrics"] if key.startswith(prefix) and key.endswith("/loss")]
    pairs = [pair for key in keys for pair in zip(curve(run, key), curve(other, key), strict=True)]
    return max(abs(ours - theirs) / max(1, abs(ours)) for ours, theirs in pairs if ours is not None)


def _last_error(error: AssertionError) -> str:
    lines = str(error).strip().splitlines()
    return next((line for line in reversed(lines) if line.startswith("error: ")), lines[-1])


def main() -> None:
    started, has_passed = time.monotonic(), True
    os.environ.setdefault("OMP_NUM_THREADS", "1")
    print("| check | result | found |\n|---|---|---|", flush=True)
    with tempfile.TemporaryDirectory() as folder:
        try:
            for name, is_ok, found in check_devices(Path(folder), sys.argv[1:]):
                print(f"| {name} | {'ok' if is_ok else 'FAILED'} | {found} |", flush=True)
                has_passed &= is_ok
        except AssertionError as error:
            print(f"| train.py | FAILED | {_last_error(error)} |")
            has_passed = False
    where = "" if torch.cuda.device_count() else " There is no GPU here, so it ran on the CPU."
    print(f"\nThat took {time.monotonic() - started:.0f} s.{where}")
    sys.exit(not has_passed)


if __name__ == "__main__":
    main()
