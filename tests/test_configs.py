"""Every file in configs/ resumes exactly, evaluates repeatably, and trains the same on another layout."""

import json
import re
import shutil

import pytest
from torch import nn

from template.api import load_task

from . import stand_ins
from .launching import ROOT, curve, outcome, script, summary, train

FEW_STEPS = ["train.steps=5", "log.every=1", "train.precision=fp32", "train.compile=false", "wandb.mode=disabled"]
OUT_OF_REACH = r"error: .*(no such file|cannot read the (model|tokenizer)|No module named (?!'(tests|template)\b)).*"


def check_exactness(folder, settings):
    settings = [*settings, *FEW_STEPS]
    first = train(folder / "unbroken", *settings)
    if missing := re.search(OUT_OF_REACH, first.err):
        pytest.skip(missing[0])
    first.ok()

    for limit in ("0.001", "0.001", "null"):  # a launch makes at least one step
        train(folder / "resumed", *settings, f"run.time_limit={limit}").ok()
    if outcome(folder / "resumed") != outcome(folder / "unbroken"):
        train(folder / "again", *settings).ok()
        if outcome(folder / "again") != outcome(folder / "unbroken"):
            pytest.fail(
                "Two unbroken runs differ, so there is unseeded randomness. Draw from the global generators of torch, "
                "numpy or random, not from default_rng(), the clock or the order of a set."
            )
        pytest.fail(
            "A resumed run differs, so the task has state that checkpoints lack. Keep it in a buffer or in extra "
            "state, or work it out from `done` in before_step."
        )

    check_evaluation(folder / "unbroken")
    task = load_task(folder / "unbroken")
    if not task.depends_on_layout:
        check_layout(folder, settings, micro_batch_size=max(2, task.config.train.batch_size // 5))


def check_evaluation(run):
    logged = summary(run)["metrics"]
    if any(key.startswith("val/") for key in logged):
        again = json.loads(script("eval.py", run).ok().out)
        for key in again.keys() & logged.keys():
            if again[key] != pytest.approx(logged[key], rel=1e-5):
                pytest.fail(f"eval.py finds another {key}, so evaluation depends on state that the weights lack.")


def check_layout(folder, settings, micro_batch_size):
    def without_dropout(name, *more, processes=1):
        return script(
            "tests/without_dropout.py", *settings, *more, f"run.dir={folder / name}", processes=processes
        ).ok()

    without_dropout("one")
    told = without_dropout("spread", f"train.micro_batch_size={micro_batch_size}", processes=2).err
    if "`gather` sees one micro-batch" in told:  # such a loss is free of the processes only
        shutil.rmtree(folder / "spread")
        without_dropout("spread", processes=2)
    one, spread = load_task(folder / "one"), load_task(folder / "spread")
    advice = "If this is meant, set `depends_on_layout = True` in the task."
    norms = {type(each).__name__ for each in one.modules() if isinstance(each, nn.modules.batchnorm._BatchNorm)}
    for key in [key for key in summary(folder / "one")["metrics"] if key.endswith("/loss")]:
        if curve(folder / "spread", key) != pytest.approx(curve(folder / "one", key), rel=1e-4, abs=1e-5):
            cause = " and ".join(norms) or "noise drawn in forward or collate, or a wrong count: Mean takes a sum"
            pytest.fail(
                f"{key} changes with the processes and the micro-batch size. The likely cause is {cause}. {advice}"
            )
    for name, buffer in one.named_buffers():
        ours, theirs = buffer.to_dense().double(), spread.get_buffer(name).to_dense().double()
        if ours.shape != theirs.shape or not ours.allclose(theirs, rtol=1e-3, atol=1e-3, equal_nan=True):
            pytest.fail(
                f"The buffer {name} changes with the processes and the micro-batch size: each forward pass sees only "
                f"a part of the batch. Update it from `gather`, or in after_step. {advice}"
            )


@pytest.fixture(params=sorted((ROOT / "configs").rglob("*.yaml")), ids=lambda file: file.stem)
def settings(request, tmp_path):
    stand_in = getattr(stand_ins, request.param.stem.replace("-", "_"), stand_ins.default)
    return [f"--config={request.param}", *stand_in(tmp_path)]


def test_config_resumes_exactly_and_is_free_of_the_layout(settings, tmp_path):
    check_exactness(tmp_path, settings)


@pytest.mark.gpu
def test_config_resumes_exactly_on_a_gpu(settings, tmp_path):
    settings = [*settings, *FEW_STEPS, "train.precision=auto", "train.deterministic=true"]
    for name, limit in [("unbroken", "null"), ("resumed", "0.001"), ("resumed", "null")]:
        train(tmp_path / name, *settings, f"run.time_limit={limit}", env={"ACCELERATE_USE_CPU": "false"}).ok()
    assert outcome(tmp_path / "resumed") == outcome(tmp_path / "unbroken")
