"""What the config of `accelerate launch` asks for, as its variables tell. Each key is obeyed, or refused by name."""

import os
from typing import NamedTuple

from ..config.schema import Distributed
from ..utils import UserError, get_world_size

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
    fsdp: bool = False
    replicas: int = 1
    recomputes: bool = False
    has_unused: bool = False
    starts_sharded: bool = True
    reshards: bool = True  # after the forward pass
    wrap_policy: str = ""
    wrap_classes: tuple[str, ...] = ()
    wrap_size: int = 0


def refuse_what_is_not_obeyed() -> None:
    for variable, (key, allowed, advice) in LIMITS.items():
        if (value := os.environ.get(variable)) is not None and value.lower() not in allowed:
            setting = key if ":" in key else f"{key}: {value}"
            raise UserError(f"the Accelerate config has {setting}, which this loop cannot obey; {advice}")


def read_layout(settings: Distributed, processes: int | None = None) -> Layout:
    env, processes = os.environ, processes or get_world_size()
    fsdp = processes > 1 and (settings.fsdp or "FSDP_VERSION" in env)
    replicas = max(settings.replicas, int(env.get("PARALLELISM_CONFIG_DP_REPLICATE_SIZE", 1))) if fsdp else 1
    if processes % replicas:
        raise UserError(f"distributed.replicas is {replicas}, which does not divide the {processes} processes")
    if fsdp and int(env.get("PARALLELISM_CONFIG_DP_SHARD_SIZE", processes // replicas)) != processes // replicas:
        raise UserError(
            f"parallelism_config_dp_shard_size must be the processes over the replicas, {processes // replicas}"
        )
    classes = env.get("FSDP_TRANSFORMER_CLS_TO_WRAP", "").split(",")
    return Layout(
        fsdp=fsdp,
        replicas=replicas,
        recomputes=settings.activation_checkpointing or env.get("FSDP_ACTIVATION_CHECKPOINTING") == "true",
        has_unused=settings.find_unused_parameters,
        starts_sharded=env.get("FSDP_CPU_RAM_EFFICIENT_LOADING") != "false",
        reshards=env.get("FSDP_RESHARD_AFTER_FORWARD") != "false",
        wrap_policy=env.get("FSDP_AUTO_WRAP_POLICY", ""),
        wrap_classes=tuple(name.strip() for name in classes if name.strip()),
        wrap_size=int(env.get("FSDP_MIN_NUM_PARAMS", 0)),
    )
