"""The Accelerator, under any launcher."""

import os
from contextlib import suppress
from datetime import timedelta
from typing import TYPE_CHECKING, Any

import psutil
import torch

from .addresses import master_address
from .errors import UserError
from .gpus import require_own_devices, require_usable_gpus
from .processes import LAUNCHERS, world_info_from_env
from .rendezvous import DEFAULT_TIMEOUT, job_store, meet

if TYPE_CHECKING:
    from accelerate import Accelerator


def default_dtype() -> torch.dtype:
    """bf16 on a CUDA GPU that has it natively, fp16 on an older one, and fp32 elsewhere."""
    if not torch.cuda.is_available() or cpu_was_asked_for():
        return torch.float32
    return torch.bfloat16 if torch.cuda.is_bf16_supported(including_emulation=False) else torch.float16


def dtype_named(name: str, key: str) -> torch.dtype:
    dtypes = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
    dtypes |= {str(each).removeprefix("torch."): each for each in dtypes.values()}
    if name not in dtypes:
        raise UserError(f"{key} should be one of {', '.join(dtypes)}, but is {name}")
    return dtypes[name]


def cpu_was_asked_for() -> bool:
    return os.environ.get("ACCELERATE_USE_CPU", "").lower() in ("1", "true")


def init_distributed(timeout: float = DEFAULT_TIMEOUT, cpu: bool = False, **kwargs: Any) -> "Accelerator":
    """Returns an Accelerator, built with `kwargs`, whose process group holds every process that was launched."""
    from accelerate import Accelerator, PartialState

    env = os.environ
    local_rank, rank, world_size = world_info_from_env()
    cpu = cpu or cpu_was_asked_for()
    _require_same_state(cpu, kwargs.get("mixed_precision"))
    if not cpu:
        require_usable_gpus()
    if world_size == 1:
        if _launcher_meant_several():
            raise UserError(
                "several processes were asked for, but the launcher started one: "
                "use --config_file accelerate_configs/multi_cpu.yaml or multi_gpu.yaml"
            )
        for name in LAUNCHERS[0]:
            env.pop(name, None)
        return Accelerator(cpu=cpu, **kwargs)

    # Without `cpu`, Accelerate makes each process on a machine without CUDA a rank 0 of its own.
    cpu = cpu or not torch.cuda.is_available()
    host, port = master_address()
    env.update(LOCAL_RANK=str(local_rank), RANK=str(rank), WORLD_SIZE=str(world_size))
    env.update(MASTER_ADDR=host, MASTER_PORT=str(port))
    if "OMP_NUM_THREADS" not in env:  # as torchrun does, so that processes do not fight over cores
        env["OMP_NUM_THREADS"] = "1"
        torch.set_num_threads(1)
    if not cpu:  # SLURM may show each task only its own GPU
        env["LOCAL_RANK"] = str(local_rank % torch.cuda.device_count())
    if not torch.distributed.is_initialized():
        meet(timeout)
        require_own_devices(None if cpu else int(env["LOCAL_RANK"]), kwargs.get("mixed_precision"))
        PartialState(cpu, store=job_store(), rank=rank, world_size=world_size, timeout=timedelta(seconds=timeout))
    accelerator = Accelerator(cpu=cpu, **kwargs)
    env["LOCAL_RANK"] = str(local_rank)
    if accelerator.num_processes != world_size:
        raise UserError(f"{world_size} processes were launched, but the group has {accelerator.num_processes}")
    return accelerator


def _launcher_meant_several() -> bool:
    """For several processes, Accelerate's one-process launcher sets a port and then starts one all the same."""
    with suppress(psutil.Error):  # another user's process, such as SLURM's or sshd, is not that launcher
        has_port = {"ACCELERATE_USE_CPU", "MASTER_PORT"} <= os.environ.keys()
        return has_port and "MASTER_PORT" not in psutil.Process(os.getppid()).environ()
    return False


def _require_same_state(cpu: bool, precision: str | None) -> None:
    from accelerate.state import AcceleratorState, is_initialized

    if not is_initialized():
        return
    state, advice = AcceleratorState(), "Accelerate fixes that for a process's life, so start a new process"
    if precision not in (None, state.mixed_precision):
        first, now = (str(each).replace("no", "fp32") for each in (state.mixed_precision, precision))
        raise UserError(f"train.precision is {now}, but this process has already used {first}. {advice}")
    if cpu and state.device.type != "cpu":
        raise UserError(f"the CPU was asked for, but this process has already used {state.device}. {advice}")
