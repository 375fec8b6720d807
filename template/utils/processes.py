"""Which process this is, and sums over all of them."""

import os
from collections.abc import Sequence
from typing import TypeVar

import psutil
import torch
import torch.distributed as dist
from torch import Tensor

T = TypeVar("T")
# Innermost first: torchrun and mpirun are often started inside a SLURM job.
LAUNCHERS = [
    ("LOCAL_RANK", "RANK", "WORLD_SIZE"),
    ("OMPI_COMM_WORLD_LOCAL_RANK", "OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
    ("MPI_LOCALRANKID", "PMI_RANK", "PMI_SIZE"),
    ("SLURM_LOCALID", "SLURM_PROCID", "SLURM_STEP_NUM_TASKS"),
    ("SLURM_LOCALID", "SLURM_PROCID", "SLURM_NTASKS"),
]


def world_info_from_env() -> tuple[int, int, int]:
    """(local rank, rank, world size), all from one launcher."""
    for names in LAUNCHERS:
        if all(os.environ.get(name) for name in names):
            local_rank, rank, world_size = (int(os.environ[name]) for name in names)
            is_alone = names[0] == "SLURM_LOCALID" and rank == 0 and _is_in_a_slurm_shell(names[-1])
            return (0, 0, 1) if is_alone else (local_rank, rank, world_size)
    return 0, 0, 1


def _is_in_a_slurm_shell(counted_by: str) -> bool:
    """An sbatch script and the shell of `srun --pty` have the variables of task 0, but nobody starts the others."""
    if "SLURM_PTY_PORT" not in os.environ:
        return counted_by == "SLURM_NTASKS" and "SLURM_STEP_ID" not in os.environ
    try:  # an srun that is typed in that shell passes the port on, but its tasks have no terminal
        task = psutil.Process(int(os.environ["SLURM_TASK_PID"]))
        return task.pid != os.getpid() and task.terminal() is not None
    except (KeyError, psutil.Error):
        return True


def get_rank() -> int:
    return dist.get_rank() if dist.is_initialized() else 0


def get_world_size() -> int:
    return dist.get_world_size() if dist.is_initialized() else 1


def is_distributed() -> bool:
    return get_world_size() > 1


def is_main_process(local: bool = False) -> bool:
    """Whether this is the first process of the job or, with `local`, of this machine."""
    return not is_distributed() or (world_info_from_env()[0] if local else get_rank()) == 0


def to_host(values: Sequence[Tensor | float]) -> list[float]:
    """Numbers and 0-d tensors as numbers, in one read from the device."""
    tensors = [value for value in values if isinstance(value, Tensor)]
    if not all(tensor.is_cpu for tensor in tensors):
        device = next(tensor.device for tensor in tensors if not tensor.is_cpu)
        tensors = [tensor.to(device) for tensor in tensors]
    numbers = iter(torch.stack(tensors).tolist() if tensors else [])
    return [next(numbers) if isinstance(value, Tensor) else value for value in values]


def sum_over_processes(values: Sequence[Tensor | float]) -> list[float]:
    """Each value summed over all processes, in one collective and one read from the device."""
    if not is_distributed():
        return to_host(values)
    vector = as_vector(values, torch.float64, "cuda" if dist.get_backend() == "nccl" else "cpu")
    dist.all_reduce(vector)
    return vector.tolist()


def as_vector(values: Sequence[Tensor | float], dtype: torch.dtype, device: torch.device | str) -> Tensor:
    """Numbers and 0-d tensors in one tensor, without a read from the device."""
    vector = torch.tensor([0 if isinstance(value, Tensor) else value for value in values], dtype=dtype)
    vector = vector.to(device, non_blocking=True)
    for index, value in enumerate(values):
        if isinstance(value, Tensor):
            vector[index] = value.detach()
    return vector


def from_each_process(value: T) -> list[T]:
    """Every process's value, by rank. Too slow for each step."""
    values = [value] * get_world_size()
    if is_distributed():
        dist.all_gather_object(values, value)
    return values
