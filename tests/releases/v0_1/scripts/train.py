"""Trains a task: accelerate launch train.py [--config FILE]... [key=value]...

The same command continues the run in run.dir, on any number of processes.
"""

from pathlib import Path
from typing import Any

from template.data.batches import Batches
from template.run.announcements import announce_end, announce_start, describe_layout
from template.run.failures import run_script
from template.run.stopping import Stop
from template.run.tracking import Tracker
from template.training.evaluation import Evaluation
from template.training.gradients import Gradients
from template.training.hardware import distribute, set_up
from template.training.optimizers import Optimizers
from template.training.overfit import overfit
from template.training.progress import Best, Progress

from template.config import Config, parse_command_line
from template.run.checkpoints import Checkpoints, restore
from template.run.folder import RunFolder
from template.run.profiling import profiled
from template.run.provenance import record_launch
from template.run.weights import load_run_weights, save_weights
from template.task import build_task
from template.utils import EMA, AutoGradClipper, GlobalTimer, GradClipper, UserError, exclude_from_timer
from template.utils.rendezvous import main_first


def train(config: Config) -> None:
    stop = Stop(config.run.time_limit)
    accelerator = set_up(config)  # the device, the process group and mixed precision
    folder = RunFolder(config)
    if folder.is_finished:
        return announce_end(folder.path)

    # The task and its data. The main process goes first, so that data is prepared once.
    task = main_first(lambda: build_task(config, folder.assets))
    if config.train.init_from and not folder.checkpoint:
        load_run_weights(task, Path(config.train.init_from).expanduser())
    batches = main_first(lambda: Batches(task, "train"))
    evaluation = main_first(lambda: Evaluation(task, accelerator))
    task.to(accelerator.device)
    if config.train.overfit:
        return overfit(task, batches)
    best = Best(config)
    evaluation.try_out(task, best.metric)

    # The parts of a step. `model` is the task inside DDP, FSDP or torch.compile.
    ema = EMA(task, config.ema.decay, config.ema.schedule) if config.ema.decay is not None else None
    model = distribute(task, ema, accelerator, config)
    gradients = Gradients(model, task, accelerator, config)
    optimizers = Optimizers(task.optimizers())
    progress = Progress(config, batches.total)
    adjust_lr = optimizers.schedule(config.schedule, progress.length)
    clipper = GradClipper(task, config.clip.max_norm if config.clip.mode == "norm" else None)
    if config.clip.mode == "auto":
        clipper = AutoGradClipper(task, config.clip.percentile, config.clip.history)
    timer = GlobalTimer()
    tracker = Tracker(config, timer, progress, best, batches, evaluation)

    # All that a checkpoint holds. Anything of yours with state_dict and load_state_dict can join.
    state = {
        "task": task,
        "ema": ema,
        "optimizers": optimizers,
        "clipper": clipper,
        "gradients": gradients,
        "progress": progress,
        "best": best,
        "timer": timer,
        "evaluation": evaluation,
        "tracker": tracker,
    }
    if folder.checkpoint:
        restore(folder.checkpoint, state)
    finished, stopped = progress.done == 1 or best.out_of_patience, False
    if finished and folder.has_changed:
        raise UserError(f"{folder.path} has no steps left that the changes could apply to: raise the budget too")

    # Nothing was written so far, so a mistake leaves no half-made run.
    stop.listen()
    folder.begin(task.assets)
    checkpoints = Checkpoints(folder.path, state, config.checkpoint.keep)
    layout = describe_layout(accelerator, batches, progress.step)
    if accelerator.is_main_process:
        record_launch(folder.path, stop.command, layout)
    announce_start(folder.path, batches, layout)
    tracker.open(folder.path, stop.started)

    loader = batches.load(accelerator.device, progress.examples, progress.position)
    loader = profiled(loader, config.log.profile, folder.path / "trace.json")
    if finished:  # the last launch was cut off in its last save, or after it
        checkpoints.save(progress.step, latest=True, best=False)
    timer.start()
    while not (finished or stopped):
        batch = next(loader)
        adjust_lr(progress.tick)
        task.before_step(progress.done)

        # Forward and backward over the micro-batches. All processes get the same outcome, and so act alike.
        outcome = gradients.compute(batch, progress.step, stop.is_wanted, timer.get_time())
        threshold = None
        if outcome.usable:
            threshold = clipper.clip_gradients(outcome.grad_norm)
            optimizers.step()
            if ema:
                ema.update(progress.done)
            task.after_step(progress.done)
        progress.advance(batch, outcome.seconds)
        tracker.add(outcome)

        metrics: dict[str, Any] = {}
        is_best = False
        if progress.is_due(config.eval.every):
            with exclude_from_timer(timer):
                metrics = evaluation({"val": task, "val_ema": ema.module} if ema else {"val": task})
            is_best = best.update(metrics, progress.step)
        finished, stopped = progress.done == 1 or best.out_of_patience, outcome.stop
        if progress.is_due(config.log.every) or finished:
            update = {"lr": optimizers.lr, "grad_norm": outcome.grad_norm, "clip_threshold": threshold}
            metrics = tracker.training_metrics() | update | metrics
        if metrics:
            tracker.log(metrics)

        # Steps that are not finite must not push out the last good checkpoint.
        is_due = finished or stopped or (progress.is_due(config.checkpoint.every) and not gradients.bad_steps)
        if is_due or is_best:
            with exclude_from_timer(timer):
                checkpoints.save(progress.step, latest=is_due, best=is_best)
                tracker.write_summary("running")
        checkpoints.raise_if_failed()

    timer.pause()
    checkpoints.wait()
    if finished:
        save_weights(folder.path, task, ema)
    tracker.close("finished" if finished else "stopped")
    announce_end(folder.path, stop.command_to_continue(folder.path))


if __name__ == "__main__":
    run_script(lambda: train(parse_command_line(__doc__)))
