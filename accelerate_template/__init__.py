"""The library under train.py. These are its public names; only readers/, tables/, chat/ and testing/ add more."""

from .config.command_line import Parser, parse_command_line
from .config.loading import load_config
from .config.schema import Clip, Config, Schedule, Section
from .config.targets import instantiate
from .config.yaml import load_config_from_yaml
from .console import note, say, say_table, warn
from .data.datasets import Arrays, Rollouts
from .data.hold_out import split_mask
from .data.own_loader import Batches
from .data.parts import split_source
from .data.paths import find_files
from .data.seeds import derive_seed, set_seed
from .data.shards import Mixture, Shards
from .distributed.accelerator import build_accelerator, init_distributed
from .distributed.devices import attention_for_sampling, default_dtype
from .distributed.fsdp import blocks
from .distributed.group import gather
from .distributed.shutdown import restart_if_out_of_memory, run_script
from .errors import RunError, UserError
from .files import strict_json, write_rows
from .log.trackers import init_wandb
from .model.frozen import freeze_pretrained
from .model.large_models import frozen_copy, load_later, weights_can_wait, without_weights
from .model.metrics import AverageMeter, Collect, Mean, reduce_loss
from .model.modules import get_param_count
from .model.optim import build_optimizer
from .model.weights import load_model, save_model
from .project import __version__, register_project
from .ranks import get_rank, get_world_size, is_distributed, is_main_process, world_info_from_env
from .run.launch import launch_run
from .step.optimizers import prepare_optimizers
from .step.schedulers import RateScale
from .step.trained import load_task
from .store.folder import create_run_dir
from .store.records import save_config
from .task import Task
from .tools.inference import evaluate_run, export_run, predict_run
from .tools.plan import plan_run
from .tools.report import compare_runs
from .tools.sweep import run_sweep

# fmt: off
__all__ = [
    # For a task:
    "Task", "Section", "Mean", "Collect", "Arrays", "Shards", "Mixture", "Batches", "Rollouts", "UserError", "RunError",
    "build_optimizer", "blocks", "gather", "freeze_pretrained", "frozen_copy", "derive_seed",
    "find_files", "split_source", "split_mask", "write_rows", "say", "say_table", "note", "warn",
    "without_weights", "weights_can_wait", "load_later", "attention_for_sampling",
    # For train.py:
    "Config", "load_config", "parse_command_line", "run_script", "build_accelerator", "launch_run",
    "prepare_optimizers", "RateScale", "Schedule", "Clip", "restart_if_out_of_memory",
    # For the other scripts, and for notebooks:
    "load_task", "evaluate_run", "predict_run", "export_run", "plan_run", "run_sweep", "compare_runs",
    "Parser", "strict_json", "register_project", "__version__",
    # Helpers that work in any script:
    "AverageMeter", "reduce_loss", "get_param_count", "set_seed", "default_dtype", "init_distributed",
    "world_info_from_env", "get_rank", "get_world_size", "is_distributed", "is_main_process",
    "load_config_from_yaml", "instantiate", "create_run_dir", "save_config", "init_wandb", "save_model", "load_model",
]
# fmt: on
