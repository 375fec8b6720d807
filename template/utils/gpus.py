"""What can be known of the GPUs before any long wait."""

import os
import re
import socket
import subprocess
import warnings
from collections import Counter
from contextlib import suppress

import torch

from .errors import UserError, cause_of
from .processes import world_info_from_env
from .rendezvous import from_all


def require_usable_gpus() -> None:
    """torch would train on the CPU instead, or fail in its first kernel."""
    if os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0] in ("", "-1", "NoDevFiles"):
        return
    if problem := _too_old_a_card() if torch.cuda.is_available() else _why_unusable():
        raise UserError(
            f"{socket.gethostname()} has a GPU that torch {torch.__version__} cannot use: {problem}. "
            "Install another build, as in `make torch BUILD=cu126` for an older driver or card. "
            "To train on the CPU, set ACCELERATE_USE_CPU=true or CUDA_VISIBLE_DEVICES=-1."
        )


def _too_old_a_card() -> str:
    built_for = [divmod(int(each), 10) for each in re.findall(r"sm_(\d+)", str(torch.cuda.get_arch_list()))]
    if built_for and not torch.version.hip:
        card = torch.cuda.get_device_capability(world_info_from_env()[0] % torch.cuda.device_count())
        if card < min(built_for):
            return "its compute capability is {}.{}, and this build starts at {}.{}".format(*card, *min(built_for))
    return ""


def _why_unusable() -> str:
    """Empty if there is no GPU."""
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
    """Every process calls this with the index of its GPU, before the process group is made."""
    kind = f"{'the CPU' if gpu is None else 'a GPU'} in {'fp32' if precision in (None, 'no') else precision}"
    own = None if gpu is None else str(torch.cuda.get_device_properties(gpu).uuid)
    found = sorted(from_all(lambda: (world_info_from_env()[1], socket.gethostname(), kind, own)))
    if len(examples := {kind: f"rank {rank} on {host} has {kind}" for rank, host, kind, _ in reversed(found)}) > 1:
        raise UserError(
            f"all processes need one kind of device, but {' and '.join(sorted(examples.values()))}. "
            "Give each a GPU; for unlike GPUs, set train.precision"
        )
    for (host, card), count in Counter((host, card) for _, host, _, card in found).items():
        if card and count > 1:
            cards = {its_card for _, its_host, _, its_card in found if its_host == host}
            raise UserError(
                f"{count} processes on {host} would share a GPU. Start one for each GPU, so {len(cards)} there: "
                f"--num_processes {len({(host, card) for _, host, _, card in found})}, or in SLURM --ntasks-per-node"
            )
