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
