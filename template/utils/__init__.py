"""Helpers that each work alone, in any script. Nothing here imports the rest of the package."""

from .arguments import Parser
from .console import say, warn
from .devices import default_dtype, init_distributed
from .errors import RunError, UserError
from .failures import run_script
from .files import strict_json
from .frozen import freeze_pretrained
from .gathering import gather
from .gradients import AutoGradClipper, GradClipper, get_grad_norm
from .instantiation import instantiate
from .measures import AverageMeter, get_param_count, reduce_loss
from .processes import get_rank, get_world_size, is_distributed, is_main_process, world_info_from_env
from .runs import create_run_dir, save_config
from .schedules import LerpFloat, LerpTensor, cosine_lr, wsd_lr
from .seeds import set_seed
from .targets import EMA, FreezeParameters, WeightEMA, soft_update
from .timing import GlobalTimer, exclude_from_timer
from .wandb_runs import init_wandb
from .weights import load_model, save_model
from .yaml_files import load_config_from_yaml

__all__ = [
    "EMA",
    "AutoGradClipper",
    "AverageMeter",
    "FreezeParameters",
    "GlobalTimer",
    "GradClipper",
    "LerpFloat",
    "LerpTensor",
    "Parser",
    "RunError",
    "UserError",
    "WeightEMA",
    "cosine_lr",
    "create_run_dir",
    "default_dtype",
    "exclude_from_timer",
    "freeze_pretrained",
    "gather",
    "get_grad_norm",
    "get_param_count",
    "get_rank",
    "get_world_size",
    "init_distributed",
    "init_wandb",
    "instantiate",
    "is_distributed",
    "is_main_process",
    "load_config_from_yaml",
    "load_model",
    "reduce_loss",
    "run_script",
    "save_config",
    "save_model",
    "say",
    "set_seed",
    "soft_update",
    "strict_json",
    "warn",
    "world_info_from_env",
    "wsd_lr",
]
