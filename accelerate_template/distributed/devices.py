"""A device's precisions, and the checks that each process has a GPU of its own that torch can use."""

import os
import re
import socket
import subprocess
import warnings
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import torch

from ..console import warn
from ..errors import UserError, cause_of
from ..ranks import world_info_from_env
from .rendezvous import run_on_each

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


def default_dtype() -> torch.dtype:
    """Returns bf16 on a CUDA GPU that has it natively, fp16 on an older one, and fp32 elsewhere."""
    if not torch.cuda.is_available() or cpu_was_asked_for():
        return torch.float32
    return torch.bfloat16 if torch.cuda.is_bf16_supported(including_emulation=False) else torch.float16


def dtype_named(name: str, key: str) -> torch.dtype:
    dtypes = DTYPES | {str(dtype).removeprefix("torch."): dtype for dtype in DTYPES.values()}
    if name not in dtypes:
        raise UserError(f"{key} should be one of {', '.join(dtypes)}, but is {name}")
    return dtypes[name]


def precision_name(mixed_precision: str | None) -> str:
    return "fp32" if mixed_precision in (None, "no") else str(mixed_precision)


def cpu_was_asked_for() -> bool:
    return os.environ.get("ACCELERATE_USE_CPU", "").lower() in ("1", "true")


def warn_of_idle_gpus(device: torch.device) -> None:
    """Warns if a machine shows more GPUs than it has processes. Collective."""
    visible = torch.cuda.device_count() if device.type == "cuda" else 0
    machines = Counter((host, gpus) for host, gpus in run_on_each(lambda: (socket.gethostname(), visible)))
    for (host, gpus), processes in sorted(machines.items()):
        if gpus > processes:
            return warn(
                f"{gpus - processes} of the {gpus} GPUs on {host} stand idle. Start one process for each: with "
                f"accelerate_configs/multi_gpu.yaml, or in SLURM with --ntasks-per-node={gpus}"
            )


def require_usable_gpus() -> None:
    """torch would train on the CPU instead, or fail in its first kernel."""
    if os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0] in ("", "-1", "NoDevFiles"):
        return
    if problem := _why_no_kernels() if torch.cuda.is_available() else _why_no_cuda():
        raise UserError(
            f"{socket.gethostname()} has a GPU that torch {torch.__version__} cannot use: {problem}. "
            "Install another build, as in `make torch BUILD=cu126` for an older driver or card. "
            "To train on the CPU, set ACCELERATE_USE_CPU=true or CUDA_VISIBLE_DEVICES=-1."
        )


def _why_no_kernels() -> str:
    """A build's kernels run on their own generation of cards. Its PTX, named compute_N, also runs on later ones."""
    architectures = re.findall(r"(sm|compute)_(\d+)", str(torch.cuda.get_arch_list()))
    built_for = [divmod(int(number), 10) for _, number in architectures]
    if not built_for or torch.version.hip:
        return ""
    card = torch.cuda.get_device_capability(world_info_from_env()[0] % torch.cuda.device_count())
    if card < min(built_for):
        return "its compute capability is {}.{}, and this build starts at {}.{}".format(*card, *min(built_for))
    if card[0] > max(built_for)[0] and all(kind == "sm" for kind, _ in architectures):
        return "its compute capability is {}.{}, and this build ends at {}.{}".format(*card, *max(built_for))
    return ""


def _why_no_cuda() -> str:
    """Returns nothing if the machine has no GPU."""
    listed = b""
    with suppress(OSError, subprocess.TimeoutExpired):
        listed = subprocess.run(["nvidia-smi", "-L"], capture_output=True, timeout=30).stdout
    if not (listed.startswith(b"GPU") or torch.cuda.device_count()):
        return ""
    try:
        with warnings.catch_warnings(action="ignore"):
            torch.cuda.init()
    except (AssertionError, RuntimeError) as error:
        return cause_of(error).rstrip(".")
    return "CUDA is not available"


def require_own_devices(gpu: int | None, precision: str | None) -> None:
    """Refuses ranks that share a GPU or have unlike devices, before the process group would hang. Collective."""
    own_kind = f"{'the CPU' if gpu is None else 'a GPU'} in {precision_name(precision)}"
    own_card = None if gpu is None else str(torch.cuda.get_device_properties(gpu).uuid)
    ranks = sorted(run_on_each(lambda: (world_info_from_env()[1], socket.gethostname(), own_kind, own_card)))
    first_of_kind = {kind: f"rank {rank} on {host} has {kind}" for rank, host, kind, _ in reversed(ranks)}
    if len(first_of_kind) > 1:
        raise UserError(
            f"all processes need one kind of device, but {' and '.join(sorted(first_of_kind.values()))}. "
            "Give each a GPU; for unlike GPUs, set train.precision"
        )
    users = Counter((host, card) for _, host, _, card in ranks)
    for (host, card), count in users.items():
        if card and count > 1:
            cards_there = sum(other_host == host for other_host, _ in users)
            raise UserError(
                f"{count} processes on {host} would share a GPU. Start one for each GPU, so {cards_there} there: "
                f"--num_processes {len(users)}, or in SLURM --ntasks-per-node"
            )


@contextmanager
def attention_for_sampling() -> Iterator[None]:
    """Leaves out cuDNN's attention, which plans anew for each length and on a B200 has decoded wrong tokens."""
    was_enabled = torch.backends.cuda.cudnn_sdp_enabled()
    torch.backends.cuda.enable_cudnn_sdp(False)
    try:
        yield
    finally:
        torch.backends.cuda.enable_cudnn_sdp(was_enabled)
