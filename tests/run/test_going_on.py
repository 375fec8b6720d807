"""When memory runs out, the run halves its micro-batches, or prints a command that does."""

import re
import shlex

import pytest
import torch

import train as train_py
from tests.launching import assert_close, script, summary, train
from tests.support import algorithms, idioms
from tests.support.launches import here, words

from accelerate_template import get_rank, get_world_size, load_config
from accelerate_template.log.launches import read_launches

AUTO = "train.micro_batch_size=auto"


class Hungry(idioms.Base):
    """Has room for six examples, and from step 7 on for two. Only the last process runs out."""

    def errors(self, batch):
        if len(batch["x"]) > (6 if self.run_info.step < 7 else 2) and get_rank() == get_world_size() - 1:
            raise torch.OutOfMemoryError("CUDA out of memory")
        return super().errors(batch)


class HungryContrastive(algorithms.Contrastive):
    def forward(self, batch):
        metrics = super().forward(batch)
        if self.training:
            raise torch.OutOfMemoryError("CUDA out of memory")
        return metrics


def sizes(run):
    return [(launch["step"], launch["micro_batch_size"]) for launch in read_launches(run)]


def test_one_process_halves_and_goes_on_also_without_a_run_dir(tmp_path, monkeypatch):
    here(tmp_path / "roomy", idioms.Base)
    monkeypatch.chdir(tmp_path)
    assert train_py.train(load_config(overrides=words(Hungry, AUTO)))["micro_batch_size"] == 2
    (run,) = tmp_path.glob("runs/*")
    assert sizes(run) == [(0, 12), (0, 6), (7, 3), (7, 2)]
    assert_close(run, tmp_path / "roomy", 1e-7)
    script("eval.py", run).ok()


@pytest.mark.slow
def test_several_processes_save_and_stop_and_the_same_command_goes_on_at_half(run, tmp_path):
    here(tmp_path / "roomy", idioms.Base)
    for _ in range(2):
        train(run, *words(Hungry, AUTO), processes=2).refused("out of memory", "Step 7 is saved", status=1)
    train(run, *words(Hungry, AUTO), processes=2).ok()
    assert sizes(run) == [(0, 6), (7, 3), (7, 2)]
    assert_close(run, tmp_path / "roomy", 1e-6)


@pytest.mark.slow
def test_without_auto_the_printed_commands_lead_to_the_end(run):
    result = train(run, *words(Hungry, "train.micro_batch_size=6"))
    for _ in range(2):
        result = script(*shlex.split(re.search("to go on: +python (.*)", result.err)[1]))
    assert result.ok() and summary(run)["status"] == "finished"


def test_a_loss_that_gathers_is_not_halved(run):
    with pytest.raises(torch.OutOfMemoryError) as fault:
        here(run, HungryContrastive, AUTO)
    assert len(sizes(run)) == 1 and "to go on" not in " ".join(fault.value.__notes__)
