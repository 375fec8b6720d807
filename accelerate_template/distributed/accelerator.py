"""Builds the Accelerator under any launcher, and is the one reader of Accelerate's settings.

`accelerate launch` passes its config on as environment variables. Each key is obeyed, or refused by name.
"""

import os
from contextlib import nullcontext, suppress
from datetime import timedelta
from typing import TYPE_CHECKING, Any, NamedTuple

import psutil
import torch
from torch import nn

from ..config.schema import Distributed, Train
from ..console import warn
from ..errors import UserError
from ..ranks import LAUNCHER_VARIABLES, get_world_size, world_info_from_env
from .devices import DTYPES, cpu_was_asked_for, default_dtype, precision_name, require_own_devices, require_usable_gpus
from .rendezvous import DEFAULT_TIMEOUT, master_address, rendezvous

if TYPE_CHECKING:
    from accelerate import Accelerator

USE_FSDP = "use FSDP 2, as in accelerate_configs/fsdp.yaml"
# Each variable's key in the config, the values that we can obey, and what to do instead.
LIMITS = {
    "ACCELERATE_USE_DEEPSPEED": ("distributed_type: DEEPSPEED", ["false"], f"for ZeRO 3, {USE_FSDP}"),
    "ACCELERATE_USE_MEGATRON_LM": ("distributed_type: MEGATRON_LM", ["false"], USE_FSDP),
    "ACCELERATE_MIXED_PRECISION": ("mixed_precision", ["no", "bf16", "fp16"], "use bf16"),
    "ACCELERATE_DYNAMO_USE_REGIONAL_COMPILATION": ("dynamo_use_regional_compilation", ["false"], "leave it out"),
    "PARALLELISM_CONFIG_TP_SIZE": ("parallelism_config_tp_size", ["1"], USE_FSDP),
    "PARALLELISM_CONFIG_CP_SIZE": ("parallelism_config_cp_size", ["1"], USE_FSDP),
    "PARALLELISM_CONFIG_SP_SIZE": ("parallelism_config_sp_size", ["1"], USE_FSDP),
    "FSDP_VERSION": ("fsdp_version", ["2"], f"FSDP 1 is not supported: {USE_FSDP}"),
    "FSDP_SHARDING_STRATEGY": ("fsdp_sharding_strategy", ["full_shard", "1"], "for HSDP, set distributed.replicas"),
    "FSDP_RESHARD_AFTER_FORWARD": ("fsdp_reshard_after_forward", ["true", "false"], "make it true or false"),
    "FSDP_OFFLOAD_PARAMS": ("fsdp_offload_params", ["false"], "add processes; plan.py tells how many"),
    "FSDP_ACTIVATION_CHECKPOINTING_OFFLOAD": ("fsdp_activation_checkpointing_offload", ["false"], "leave it out"),
    "FSDP_STATE_DICT_TYPE": (
        "fsdp_state_dict_type",
        ["sharded_state_dict"],
        "make it SHARDED_STATE_DICT; the final weights are one whole file all the same",
    ),
    "FSDP_BACKWARD_PREFETCH": ("fsdp_backward_prefetch", ["backward_pre"], "leave it out"),
    "FSDP_FORWARD_PREFETCH": ("fsdp_forward_prefetch", ["false"], "leave it out"),
    "FSDP_USE_ORIG_PARAMS": ("fsdp_use_orig_params", ["true"], "leave it out"),
    "FSDP_IGNORED_MODULES": ("fsdp_ignored_modules", [], "leave it out"),
}


class Layout(NamedTuple):
    """How a model is spread over the ranks, from the `distributed:` section and Accelerate's config together."""

    fsdp: bool = False
    replicas: int = 1
    activation_checkpointing: bool = False
    find_unused_parameters: bool = False
    reduce_dtype: torch.dtype = torch.float32
    timeout: float = DEFAULT_TIMEOUT
    starts_sharded: bool = True
    reshard_after_forward: bool = True
    wrap_policy: str = ""
    wrap_classes: tuple[str, ...] = ()
    wrap_size: int = 0


def build_accelerator(train: Train, distributed: Distributed) -> "Accelerator":
    """Returns the Accelerator of a run, which has its device, its processes and its precision. Collective."""
    for variable, (key, allowed, advice) in LIMITS.items():
        if (value := os.environ.get(variable)) is not None and value.lower() not in allowed:
            setting = key if ":" in key else f"{key}: {value}"
            raise UserError(f"the Accelerate config has {setting}, which this loop cannot obey; {advice}")
    launched = os.environ.get("ACCELERATE_MIXED_PRECISION", "no")
    precision = {"fp32": "no", "auto": launched}.get(train.precision, train.precision)
    if train.precision == "auto" and launched == "no":
        precision = {torch.bfloat16: "bf16", torch.float16: "fp16"}.get(default_dtype(), "no")
    # On a CPU, Accelerate's FSDP plugin quietly gives DDP and its mesh raises, so we shard on every device ourselves.
    os.environ.pop("ACCELERATE_USE_FSDP", None)
    os.environ.pop("ACCELERATE_USE_PARALLELISM_CONFIG", None)
    accelerator = init_distributed(distributed.timeout, mixed_precision=precision)
    accelerator.native_amp = precision != "no"  # Accelerate leaves fp16 off on a CPU
    if not accelerator.native_amp:  # then its autocast does nothing, but takes 2% of a tiny model's step
        accelerator.autocast = lambda autocast_handler=None: nullcontext()
    # The loss carries its own weight and fp16's scale, so Accelerate must not apply its own on top.
    accelerator.backward = lambda loss, **options: loss.backward(**options)
    if accelerator.device.type == "cuda":
        torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = train.tf32
    if launched not in ("no", precision):
        warn(f"train.precision={train.precision} overrides the Accelerate config's mixed_precision: {launched}")
    return accelerator


def read_layout(settings: Distributed, processes: int | None = None) -> Layout:
    env, processes = os.environ, processes or get_world_size()
    fsdp = processes > 1 and (settings.fsdp or "FSDP_VERSION" in env)
    replicas = max(settings.replicas, int(env.get("PARALLELISM_CONFIG_DP_REPLICATE_SIZE", 1))) if fsdp else 1
    if processes % replicas:
        raise UserError(f"distributed.replicas is {replicas}, which does not divide the {processes} processes")
    shards = processes // replicas
    if fsdp and int(env.get("PARALLELISM_CONFIG_DP_SHARD_SIZE", shards)) != shards:
        raise UserError(f"parallelism_config_dp_shard_size must be the processes over the replicas, {shards}")
    wrap_classes = env.get("FSDP_TRANSFORMER_CLS_TO_WRAP", "").split(",")
    recomputes = settings.activation_checkpointing or env.get("FSDP_ACTIVATION_CHECKPOINTING") == "true"
    return Layout(
        fsdp=fsdp,
        replicas=replicas,
        activation_checkpointing=recomputes,
        find_unused_parameters=settings.find_unused_parameters,
        reduce_dtype=DTYPES[settings.reduce_dtype],
        timeout=settings.timeout,
        starts_sharded=env.get("FSDP_CPU_RAM_EFFICIENT_LOADING") != "false",
        reshard_after_forward=env.get("FSDP_RESHARD_AFTER_FORWARD") != "false",
        wrap_policy=env.get("FSDP_AUTO_WRAP_POLICY", ""),
        wrap_classes=tuple(name.strip() for name in wrap_classes if name.strip()),
        wrap_size=int(env.get("FSDP_MIN_NUM_PARAMS", 0)),
    )


def compile_if_asked(task: nn.Module, accelerator: "Accelerator", is_asked: bool) -> Any:
    """Compiles the task if train.compile asks for it, or the Accelerate config's dynamo_config does."""
    dynamo = accelerator.state.dynamo_plugin
    if dynamo.backend.value != "NO":
        return torch.compile(task, **dynamo.to_kwargs())
    return torch.compile(task) if is_asked else task


def init_distributed(timeout: float = DEFAULT_TIMEOUT, cpu: bool = False, **kwargs: Any) -> "Accelerator":
    """Returns an Accelerator, built with `kwargs`, whose group holds every process that was launched. Collective."""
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
        for name in LAUNCHER_VARIABLES[0]:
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
        job = rendezvous(timeout)
        require_own_devices(None if cpu else int(env["LOCAL_RANK"]), kwargs.get("mixed_precision"))
        store = torch.distributed.PrefixStore("group", job.store)
        PartialState(cpu, store=store, rank=rank, world_size=world_size, timeout=timedelta(seconds=timeout))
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
        first, now = precision_name(state.mixed_precision), precision_name(precision)
        raise UserError(f"train.precision is {now}, but this process has already used {first}. {advice}")
    if cpu and state.device.type != "cpu":
        raise UserError(f"the CPU was asked for, but this process has already used {state.device}. {advice}")
