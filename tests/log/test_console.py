import pytest

from tests.launching import TOY, Job, command, launcher, summary
from tests.support.launches import task


@pytest.mark.slow
def test_multi_cpu_is_two_processes_with_one_voice(run):
    result = command(*launcher("multi_cpu"), f"run.dir={run}", "train.steps=20").ok()
    assert summary(run)["world_size"] == 2 and result.out.count("run folder") == 1


@pytest.mark.slow
def test_a_terminal_that_takes_only_ascii_gets_escapes(run):
    words = ["python", "train.py", TOY, task("Chatty"), f"run.dir={run}"]
    assert r"na\xefve \u65e5" in Job(*words, processes=None, env={"PYTHONIOENCODING": "ascii"}).wait().ok().out
