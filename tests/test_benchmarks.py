import sys

import pytest

from tests.launching import command


@pytest.mark.slow
def test_the_gpu_benchmark_runs_in_its_small_form():
    table = command(sys.executable, "-m", "benchmarks", "--only", "gpu").ok().out.strip().splitlines()[-3:]
    cells = [line.split(" | ") for line in table]
    assert [row[0] for row in cells] == ["| MLP", "| GPT", "| LoRA"] and all(float(row[3]) > 0 for row in cells)
