"""All that the scripts need beside `task` and `utils`. These names stay; what is behind them may change."""

from .config import Config, load_config, parse_command_line
from .run.opening import open_run
from .run.sketching import sketch_task
from .run.using import evaluate_run, export_run, predict_run
from .run.weights import load_task
from .study.commands import compare_runs, run_sweep
from .training.accumulation import Accumulator
from .training.layout import build_accelerator, compile_if_asked
from .training.phases import build_optimizers
from .training.rates import build_schedule

__all__ = [
    "Accumulator",
    "Config",
    "build_accelerator",
    "build_optimizers",
    "build_schedule",
    "compare_runs",
    "compile_if_asked",
    "evaluate_run",
    "export_run",
    "load_config",
    "load_task",
    "open_run",
    "parse_command_line",
    "predict_run",
    "run_sweep",
    "sketch_task",
]
