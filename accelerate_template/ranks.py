"""Which process this is. All of these also work without a process group."""

import os

import psutil
import torch.distributed as dist

# Innermost first: torchrun and mpirun are often started inside a SLURM job.
LAUNCHER_VARIABLES = [
    ("LOCAL_RANK", "RANK", "WORLD_SIZE"),
    ("OMPI_COMM_WORLD_LOCAL_RANK", "OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
    ("MPI_LOCALRANKID", "PMI_RANK", "PMI_SIZE"),
    ("SLURM_LOCALID", "SLURM_PROCID", "SLURM_STEP_NUM_TASKS"),
    ("SLURM_LOCALID", "SLURM_PROCID", "SLURM_NTASKS"),
]


def world_info_from_env() -> tuple[int, int, int]:
    """Returns (local rank, rank, world size), all from the variables of one launcher."""
    for names in LAUNCHER_VARIABLES:
        if all(os.environ.get(name) for name in names):
            local_rank, rank, world_size = (int(os.environ[name]) for name in names)
            is_alone = names[0] == "SLURM_LOCALID" and rank == 0 and _is_in_a_slurm_shell(names[-1])
            return (0, 0, 1) if is_alone else (local_rank, rank, world_size)
    return 0, 0, 1


def _is_in_a_slurm_shell(size_variable: str) -> bool:
    """An sbatch script and the shell of `srun --pty` have the variables of task 0, but nobody starts the others."""
    if "SLURM_PTY_PORT" not in os.environ:
        return size_variable == "SLURM_NTASKS" and "SLURM_STEP_ID" not in os.environ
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
    """Tells whether this is the first process of the job or, with `local`, of this machine."""
    if not is_distributed():
        return True
    return (world_info_from_env()[0] if local else get_rank()) == 0
