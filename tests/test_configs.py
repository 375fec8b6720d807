"""Every file in configs/ resumes exactly and trains the same on another layout. Add a config, and it is tested."""

import re

import pytest
from torch import nn

from template.config import load_config
from template.run.weights import load_task

from . import stand_ins
from .launching import ROOT, TOY, curve, outcome, train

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
            "A resumed run differs, so the task has state that checkpoints lack. Keep it in a buffer, or work it out "
            "from `done` in before_step."
        )

    task = load_task(folder / "unbroken")
    if task.depends_on_layout:
        return
    micro_batch = f"train.micro_batch_size={max(2, task.config.train.batch_size // 5)}"
    train(folder / "spread", *settings, micro_batch, processes=2).ok()
    for key in ("train/loss", "val/loss"):
        if curve(folder / "spread", key) != pytest.approx(curve(folder / "unbroken", key), rel=1e-4, abs=1e-5):
            suspects = {type(module).__name__ for module in task.modules() if depends_on_layout(module)}
            cause = " and ".join(suspects) or "noise drawn in forward, or a wrong count: Mean takes a sum and its count"
            pytest.fail(
                f"{key} changes with the processes and the micro-batch size. The likely cause is {cause}. "
                "If this is meant, set `depends_on_layout = True` in the task."
            )


def depends_on_layout(module):
    is_dropout = isinstance(module, nn.modules.dropout._DropoutNd) and module.p > 0
    return is_dropout or isinstance(module, nn.modules.batchnorm._BatchNorm)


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
    ],
)
def test_a_flaw_is_explained(flaw, explanation, tmp_path):
    with pytest.raises(pytest.fail.Exception, match=explanation):
        check_exactness(tmp_path, [TOY, flaw])


def test_a_config_whose_data_is_out_of_reach_is_skipped(tmp_path):
    with pytest.raises(pytest.skip.Exception, match="elsewhere.csv"):
        check_exactness(tmp_path, ["data.path=elsewhere.csv"])


def test_the_default_config_is_free_of_dropout_and_has_every_utility_on():
    config = load_config()
    assert not config.model.get("dropout")
    assert (config.clip.mode, config.schedule.kind, config.ema.decay is None) == ("auto", "cosine", False)
