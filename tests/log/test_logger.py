import pytest
import torch

from tests.launching import TOY, curve, rows, train
from tests.support import idioms
from tests.support.idioms import BATCH
from tests.support.launches import FSDP, here, many, words
from tests.support.on_policy import Blocks

from accelerate_template import load_config
from accelerate_template.task import build_task


def test_a_line_has_the_largest_norm_since_the_last_and_what_clipping_cut(tmp_path):
    here(tmp_path / "all", idioms.Base)
    here(tmp_path / "few", idioms.Base, "log.every=8")
    norms = curve(tmp_path / "all", "grad_norm")
    for row in [row for row in rows(tmp_path / "few") if "grad_norm" in row]:
        since = norms[row["step"] - 8 : row["step"]]
        assert row["grad_norm_max"] == max(since) == norms[row["grad_norm_max_step"] - 1]
        assert 0 < row["clip_share"] == pytest.approx(sum(max(0, norm - 0.5) for norm in since) / sum(since))


def test_one_skipped_step_leaves_its_lines_loss_a_number(tmp_path):
    settings = [TOY, "task.nan_from=0.3", "task.nan_to=0.31"]
    assert "step 13: the loss is not finite" in train(tmp_path / "few", *settings, "log.every=10").ok().err
    assert len(curve(tmp_path / "few")) == 4 and None not in curve(tmp_path / "few")


@pytest.mark.slow
def test_norms_by_layer_are_torchs_also_under_fsdp(run, tmp_path):
    here(run, Blocks, "log.layers=true")
    many(2, words(Blocks, "log.layers=true", FSDP, f"run.dir={tmp_path / 'fsdp'}")).ok()
    task = build_task(load_config(overrides=words(Blocks)))
    task.errors(task.collate(task.dataset("train")[:BATCH])).mean().backward()
    for index, layer in enumerate(task.model):
        gradient, weights = (
            torch.cat([of(p).flatten() for p in layer.parameters()]) for of in (lambda p: p.grad, torch.clone)
        )
        for row in (rows(run)[0], rows(tmp_path / "fsdp")[0]):
            assert row[f"layers/model.{index}/grad_norm"] == pytest.approx(gradient.norm().item())
            assert row[f"layers/model.{index}/weight_norm"] == pytest.approx(weights.norm().item())
