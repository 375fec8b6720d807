"""The utility module. Its four files are yours to edit, and each works alone when it is copied elsewhere."""

from .clipping import AutoGradClipper, GradClipper, get_grad_norm
from .ema import EMA, FreezeParameters, WeightEMA, soft_update
from .schedules import LerpFloat, LerpTensor, cosine_lr, wsd_lr
from .timer import GlobalTimer, exclude_from_timer
from accelerate_template import (
    AverageMeter,
    Parser,
    RunError,
    UserError,
    create_run_dir,
    default_dtype,
    freeze_pretrained,
    gather,
    get_param_count,
    get_rank,
    get_world_size,
    init_distributed,
    init_wandb,
    instantiate,
    is_distributed,
    is_main_process,
    load_config_from_yaml,
    load_model,
    reduce_loss,
    run_script,
    save_config,
    save_model,
    say,
    set_seed,
    strict_json,
    warn,
    world_info_from_env,
)
