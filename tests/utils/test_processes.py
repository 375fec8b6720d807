import json
import os
import random
import sys

import numpy as np
import psutil
import pytest
import torch

from template import utils

from ..launching import command, script
from accelerate_template.distributed.rendezvous import master_address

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


def test_slurm_jobs_meet_on_their_first_node_and_on_ports_of_their_own(monkeypatch):
    found = []
    for job in ("7", "8"):
        monkeypatch.setattr(os, "environ", {"SLURM_JOB_ID": job, "SLURM_JOB_NODELIST": "gpu[03-05,9],other"})
        found.append(master_address())
    assert found[0][0] == "gpu03" and found[0][1] != found[1][1]


def test_without_a_group_this_is_the_one_main_process():
    assert (utils.get_rank(), utils.get_world_size(), utils.is_distributed()) == (0, 1, False)
    assert utils.is_main_process() and utils.is_main_process(local=True)


@pytest.mark.parametrize(
    ("cuda", "native", "expected"),
    [(False, False, torch.float32), (True, False, torch.float16), (True, True, torch.bfloat16)],
)
def test_dtype_is_decided_when_asked(cuda, native, expected, monkeypatch):
    monkeypatch.delenv("ACCELERATE_USE_CPU")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: cuda)
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda including_emulation=True: native or including_emulation)
    assert utils.default_dtype() == expected


def test_a_parent_of_another_user_is_no_obstacle(monkeypatch):
    def denied(process):
        raise psutil.AccessDenied(process.pid)

    monkeypatch.setattr(psutil.Process, "environ", denied)
    monkeypatch.setenv("MASTER_PORT", "1")
    assert utils.init_distributed().num_processes == 1


def test_seed_covers_three_generators_and_sets_the_flags():
    draws = []
    for deterministic in (True, False):
        utils.set_seed(3, deterministic=deterministic)
        draws.append((random.random(), np.random.rand(), torch.rand(()).item()))
        assert torch.are_deterministic_algorithms_enabled() == deterministic != torch.backends.cudnn.benchmark
    assert draws[0] == draws[1] and "CUBLAS_WORKSPACE_CONFIG" in os.environ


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


@pytest.mark.slow
def test_importing_utils_loads_nothing_heavy_and_nothing_else_of_ours():
    code = f"import sys, {utils.__name__}; print(*sys.modules)"
    modules = set(command(sys.executable, "-c", code).ok().out.split())
    assert not modules & {"wandb", "datasets", "accelerate"}
    package = utils.__name__.removesuffix("utils")
    folders = {name.split(".")[1] for name in modules if name.startswith(package)}
    assert folders - {"compat"} == {"utils"}  # of that, only the table of old places
