"""Trains a task: accelerate launch train.py [--config FILE]... [key=value]...

The same command continues the run in run.dir, on any number of processes.
"""

from collections.abc import Callable
from typing import Any

from template.utils import AutoGradClipper, GlobalTimer, GradClipper, WeightEMA, cosine_lr, exclude_from_timer, wsd_lr

from accelerate_template import (
    Clip,
    Config,
    RateScale,
    Schedule,
    build_accelerator,
    launch_run,
    parse_command_line,
    prepare_optimizers,
    restart_if_out_of_memory,
    run_script,
)


@restart_if_out_of_memory  # with train.micro_batch_size=auto
def train(config: Config) -> dict[str, Any]:
    """Trains until the run is finished or stopped, and returns its summary."""
    accelerator = build_accelerator(config.train, config.distributed)  # the device, the processes and the precision
    with launch_run(config, accelerator) as launch:
        if launch.is_finished:
            return launch.summary()
        config, task = launch.config, launch.task  # train.overfit shortens the config; the task is on its device

        optimizers = prepare_optimizers(task)  # one for each phase, such as a GAN's critic and generator
        adjust_lr = make_schedule(RateScale(optimizers), config.schedule, launch.total_steps)
        clippers = [make_clipper(optimizer, config.clip) for optimizer in optimizers]
        ema = None if config.ema.decay is None else WeightEMA(task, config.ema.decay, config.ema.schedule)
        timer = GlobalTimer()

        # Checkpoints hold all of these. Anything of yours with state_dict and load_state_dict can join, by keyword.
        run = launch.start(optimizers, clippers, ema, timer)
        model, progress = run.model, run.progress

        timer.start()
        for batch in run.batches():  # between two steps it logs, saves and stops when that is due
            adjust_lr(progress.tick)  # the step, or its like under a budget of time or rollouts
            task.before_step(progress.done)  # the share of training that has passed, from 0 to 1

            for optimizer, clipper in zip(optimizers, clippers, strict=True):  # once, unless the task has phases
                optimizer.zero_grad()
                for inputs in run.micro_batches(batch, optimizer):
                    with accelerator.autocast():
                        metrics = model(inputs)
                    loss = run.loss(metrics)  # the mean, so a penalty can be added here
                    # The loss weighs itself, so accelerator.backward(loss) would do just the same.
                    loss.backward()  # weighed by its share of the batch, and in fp16 scaled

                # Each .grad is now that of the whole batch, and the same on all processes.
                if run.can_update:  # it is finite, and the batch had something to learn from
                    threshold = clipper.clip_gradients(run.grad_norm)
                    optimizer.step()
                    run.log(clip_threshold=threshold)

            if run.has_updated:
                if ema is not None:
                    ema.update(progress.done)
                task.after_step(progress.done)

            run.count_step()  # `progress` moves here
            if run.evaluation_is_due():  # to train without evaluation, set eval.splits=[]
                with exclude_from_timer(timer):
                    run.evaluate()
        return run.finish()


def make_schedule(rates: RateScale, settings: Schedule, steps: int) -> Callable[[float], None]:
    """Returns `adjust_lr(step)`. Its peak is 1, by which each parameter group's own rate is multiplied."""
    if settings.kind == "none":
        return lambda step: None
    warmup = round(settings.warmup * steps if settings.warmup < 1 else settings.warmup)
    if settings.kind == "cosine":
        return cosine_lr(rates, 1.0, warmup, steps, settings.floor)
    decay = {"wsd": settings.decay, "linear": 1, "constant": 0}[settings.kind]
    return wsd_lr(rates, 1.0, warmup, steps, decay * steps, settings.floor)


def make_clipper(optimizer: Any, settings: Clip) -> GradClipper:
    if settings.mode == "auto":
        return AutoGradClipper(optimizer, settings.percentile, settings.history)
    return GradClipper(optimizer, settings.max_norm if settings.mode == "norm" else None)


if __name__ == "__main__":
    run_script(lambda: train(parse_command_line(__doc__)))
