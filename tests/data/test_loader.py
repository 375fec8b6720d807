import numpy as np
import pytest
import torch

from tests.launching import TOY, assert_close, curve, outcome, script, summary, train
from tests.support import algorithms, idioms
from tests.support.idioms import BATCH
from tests.support.launches import here, many, task, words
from tests.support.layouts import noted

from accelerate_template import Arrays, load_config
from accelerate_template.data.batch import Batch, MicroBatch
from accelerate_template.data.loader import Start
from accelerate_template.step.splits import training_loader
from accelerate_template.task import build_task


@pytest.mark.slow
def test_an_order_holds_with_epochs_workers_processes_and_a_resume(run, tmp_path):
    settings = words(algorithms.Weighted, "train.epochs=20")
    assert here(tmp_path / "one", algorithms.Weighted, "train.epochs=20")["step"] == 20 * 30 / BATCH
    assert np.mean(curve(tmp_path / "one", "train/heavy")) == pytest.approx(36 / 48, abs=0.06)
    assert not any(curve(tmp_path / "one", "train/never")) and len(set(curve(tmp_path / "one", "train/index"))) > 20
    spread = [*settings, "data.workers=2", f"run.dir={run}"]
    many(2, [*spread, "run.time_limit=0.001"], spread).ok()
    assert_close(run, tmp_path / "one", 1e-6)


@pytest.mark.slow
def test_batches_of_any_shape_reach_the_device(run, tmp_path):
    script("tests/support/pretend_gpu.py", "train.py", TOY, task("OddBatches"), f"run.dir={run}").ok()
    train(tmp_path / "cpu", TOY, task("OddBatches")).ok()
    assert_close(run, tmp_path / "cpu", 1e-3)


@pytest.mark.slow
def test_a_curriculum_is_the_same_with_workers_and_after_a_resume(tmp_path):
    here(tmp_path / "unbroken", idioms.Curriculum)
    assert train(tmp_path / "resumed", *words(idioms.Curriculum), env={"KILL_AT": "11"}).statuses == [-9]
    train(tmp_path / "resumed", *words(idioms.Curriculum, "data.workers=2")).ok()
    assert outcome(tmp_path / "resumed") == outcome(tmp_path / "unbroken")


def test_batch_norm_never_gets_a_last_batch_of_one(run):
    assert here(run, idioms.Normed, "train.epochs=1")["metrics"]["val/updates"] == 5


def test_a_batch_larger_than_an_epoch_is_the_epoch(run, capsys):
    assert here(run, idioms.Base, "train.epochs=7", "train.batch_size=1000")["step"] == 7
    assert "all 48 examples" in capsys.readouterr().out


@pytest.mark.slow
def test_a_run_moved_from_two_to_three_to_one_sees_each_example_once(run, tmp_path):
    for processes, limit in [(2, 0.001), (3, 0.001), (1, "null")]:
        train(run, TOY, "train.epochs=1", f"task.notes={tmp_path}", f"run.time_limit={limit}", processes=processes).ok()
    seen = [index for rank in range(3) for line in noted(tmp_path, "seen", rank) for index in line]
    assert sorted(seen) == list(range(203)) and summary(run)["step"] == 5


def test_a_late_batch_is_reached_without_fetching_the_earlier_ones():
    task, fetched, cpu = build_task(config := load_config(["tests/toy.yaml"])), [], torch.device("cpu")
    loader, _ = training_loader(task, task.dataset("train"), config.train, config.data, config.seed, cpu)
    loader.collate = fetched.extend
    next(loader.load(cpu, Start(examples=50 * 1_000_000)))
    assert len(fetched) == 50


def test_only_what_torch_can_pin_is_pinned(monkeypatch):
    def pin(tensor):
        assert tensor.is_cpu and tensor.layout == torch.strided and 0 not in tensor.stride()
        return tensor + 1

    monkeypatch.setattr(torch.Tensor, "pin_memory", pin)
    there = Arrays(x=torch.zeros(4, 2, device="meta"))[[0, 1]]["x"]
    data = [torch.zeros(1).expand(3), torch.zeros(2).to_sparse(), there]
    expanded, sparse, elsewhere = Batch([MicroBatch(data, False, [0])], 1).pin_memory().parts[0].data
    assert expanded.tolist() == [1, 1, 1] and sparse is data[1] and elsewhere is there
