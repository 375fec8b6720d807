"""Trains a task: accelerate launch train.py [--config FILE]... [key=value]...

The same command continues the run in run.dir, on any number of processes.
"""

from typing import Any

from template.api import (
    Accumulator,
    Config,
    build_accelerator,
    build_optimizers,
    build_schedule,
    compile_if_asked,
    open_run,
    parse_command_line,
)
from template.utils import AutoGradClipper, GlobalTimer, GradClipper, WeightEMA, exclude_from_timer, run_script


def train(config: Config) -> dict[str, Any]:
    """Trains until the run is finished or stopped, and returns its summary."""
    accelerator = build_accelerator(config.train, config.distributed)  # the device, the processes and the precision
    with open_run(config, accelerator) as run:  # the bookkeeping: the task's data, the log and the checkpoints
        if run.was_finished:
            return run.finish()
        config, task, progress = run.config, run.task, run.progress

        model = compile_if_asked(task, accelerator, config.train.compile)  # the task is on its device, or sharded
        optimizers = build_optimizers(task)  # by phase; most tasks have only one, named ""
        adjust_lr = build_schedule(config.schedule, optimizers, progress.length)
        clippers = {phase: build_clipper(optimizer, config.clip) for phase, optimizer in optimizers.items()}
        gradients = Accumulator(task, accelerator, config.seed, config.train.max_bad_steps)
        ema = None if config.ema.decay is None else WeightEMA(task, config.ema.decay, config.ema.schedule)
        timer = GlobalTimer()

        # Checkpoints hold all of these. Anything of yours with state_dict and load_state_dict can join, by keyword.
        run.begin(optimizers, clippers, gradients, ema, timer)

        timer.start()
        for batch in run.batches():
            adjust_lr(progress.tick)
            task.before_step(progress.done)

            for phase, optimizer in optimizers.items():
                optimizer.zero_grad()
                for inputs in gradients.micro_batches(batch, optimizer):
                    with accelerator.autocast():
                        metrics = model(inputs, phase) if phase else model(inputs)
                    loss = gradients.loss(metrics)  # a sum over the micro-batch: add a penalty here, as a sum too
                    loss.backward(gradients.weight)  # the same as (loss * weight).backward()
                outcome = gradients.finish(run.news())

                # Each .grad is now that of the whole batch's mean loss. All processes have the same one and the same
                # seed, so they stay equal if you change it here, such as by adding noise.
                threshold = None
                if outcome.usable:  # the gradient is finite, and the batch had something to learn from
                    threshold = clippers[phase].clip_gradients(outcome.grad_norm)
                    optimizer.step()
                run.record(phase, outcome, lr=optimizer.lr, grad_norm=outcome.grad_norm, clip_threshold=threshold)

            if run.has_updated:
                if ema:
                    ema.update(progress.done)
                task.after_step(progress.done)
            run.advance()

            if run.is_time_to_evaluate:
                with exclude_from_timer(timer):
                    run.evaluate()
            run.log()
            run.save()
        return run.finish()


def build_clipper(optimizer: Any, settings: Any) -> GradClipper:
    if settings.mode == "auto":
        return AutoGradClipper(optimizer, settings.percentile, settings.history)
    return GradClipper(optimizer, settings.max_norm if settings.mode == "norm" else None)


if __name__ == "__main__":
    run_script(lambda: train(parse_command_line(__doc__)))
