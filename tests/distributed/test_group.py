import json
import os

import pytest

from template import utils
from tests.launching import script

from accelerate_template import world_info_from_env

SLURM = {"SLURM_LOCALID": 1, "SLURM_PROCID": 5, "SLURM_NTASKS": 8}


@pytest.mark.parametrize(
    ("env", "expected"),
    [
        ({}, (0, 0, 1)),
        (SLURM, (1, 5, 8)),
        ({**SLURM, "LOCAL_RANK": 0, "RANK": 2, "WORLD_SIZE": 4}, (0, 2, 4)),
        ({**SLURM, "LOCAL_RANK": 3}, (1, 5, 8)),
        ({"SLURM_LOCALID": 0, "SLURM_PROCID": 0, "SLURM_NTASKS": 8}, (0, 0, 1)),
        ({"SLURM_LOCALID": 0, "SLURM_PROCID": 0, "SLURM_NTASKS": 8, "SLURM_STEP_ID": 0}, (0, 0, 8)),
        ({"OMPI_COMM_WORLD_LOCAL_RANK": 1, "OMPI_COMM_WORLD_RANK": 3, "OMPI_COMM_WORLD_SIZE": 4}, (1, 3, 4)),
        ({"MPI_LOCALRANKID": 1, "PMI_RANK": 3, "PMI_SIZE": 4}, (1, 3, 4)),
    ],
)
def test_world_info_comes_from_one_launcher(env, expected, monkeypatch):
    monkeypatch.setattr(os, "environ", {name: str(value) for name, value in env.items()})
    assert utils.world_info_from_env() == expected


def test_without_a_group_this_is_the_one_main_process():
    assert (utils.get_rank(), utils.get_world_size(), utils.is_distributed()) == (0, 1, False)
    assert utils.is_main_process() and utils.is_main_process(local=True)


def test_helpers_in_a_group_of_two(tmp_path):
    (tmp_path / "two.py").write_text(f"""
import json, pathlib, torch, torch.distributed as dist
from template.utils import *
init_distributed()
set_seed(0)
rank, calls, reduce = get_rank(), [], dist.all_reduce
dist.all_reduce = lambda *args: calls.append(reduce(*args))
means = reduce_loss(dict(a=torch.tensor(1.0 + 4 * rank), b=2.0 * rank), dict(a=1 + 2 * rank))
found = [means, len(calls), str(create_run_dir({str(tmp_path)!r})), is_main_process(), torch.rand(()).item()]
pathlib.Path({str(tmp_path)!r}, str(rank)).write_text(json.dumps(found))
dist.barrier()
""")
    script(tmp_path / "two.py", processes=2).ok()
    first, second = (json.loads((tmp_path / rank).read_text()) for rank in "01")
    assert first[:3] == second[:3] and first[:2] == [{"a": 4, "b": 1}, 1]
    assert (first[3], second[3]) == (True, False) and first[4] != second[4]


def test_the_shell_of_srun_pty_is_one_process(monkeypatch):
    for name, value in {"LOCALID": 0, "PROCID": 0, "STEP_NUM_TASKS": 4, "STEP_ID": 0, "PTY_PORT": 1}.items():
        monkeypatch.setenv(f"SLURM_{name}", str(value))
    assert world_info_from_env() == (0, 0, 1)
    monkeypatch.setenv("SLURM_TASK_PID", str(os.getpid()))  # srun started this very process
    assert world_info_from_env() == (0, 0, 4)
