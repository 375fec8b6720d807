"""Every file in configs/ resumes exactly and trains the same on another layout. Add a config, and it is tested."""

import re
import shutil

import pytest
from torch import nn

from template.api import load_config, load_task

from . import stand_ins
from .launching import ROOT, TOY, curve, outcome, script, summary, train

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

    task = load_task(folder / "unbroken")
    if not task.depends_on_layout:
        check_layout(folder, settings, micro_batch_size=max(2, task.config.train.batch_size // 5))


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


@pytest.mark.slow
@pytest.mark.parametrize("file", sorted((ROOT / "configs").rglob("*.yaml")), ids=lambda file: file.stem)
def test_config_resumes_exactly_and_is_free_of_the_layout(file, tmp_path):
    stand_in = getattr(stand_ins, file.stem.replace("-", "_"), stand_ins.default)
    check_exactness(tmp_path, [f"--config={file}", *stand_in(tmp_path)])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("flaw", "explanation"),
    [
        ("task.flaw=unseeded", "unseeded randomness"),
        ("task.flaw=forgetful", "state that checkpoints lack"),
        ("task.flaw=count", "a wrong count"),
        ("model.batch_norm=true", "BatchNorm1d"),
        ("task.flaw=tally", "The buffer seen"),
    ],
)
def test_a_flaw_is_explained(flaw, explanation, tmp_path):
    with pytest.raises(pytest.fail.Exception, match=explanation):
        check_exactness(tmp_path, [TOY, flaw, "model.dropout=0.2"])


@pytest.mark.slow
def test_dropout_alone_is_no_flaw(tmp_path):
    check_exactness(tmp_path, [TOY, "model.dropout=0.2"])


def test_a_config_whose_data_is_out_of_reach_is_skipped(tmp_path):
    with pytest.raises(pytest.skip.Exception, match="elsewhere.csv"):
        check_exactness(tmp_path, ["data.path=elsewhere.csv"])


def test_the_default_config_is_free_of_dropout_and_has_every_utility_on():
    config = load_config()
    assert not config.model.get("dropout")
    assert (config.clip.mode, config.schedule.kind, config.ema.decay is None) == ("auto", "cosine", False)
