# Lets wandb choose the settings: `wandb sweep sweeps/wandb.yaml`, then the `wandb agent` command that it prints.
program: train.py
method: bayes
metric:
  name: val/loss
  goal: minimize
parameters: # any keys of the config; write "null" in quotes
  optim.lr:
    distribution: log_uniform_values
    min: 0.0001
    max: 0.03
  clip.mode:
    values: [auto, norm, none]
command: # add "--config" and a file here for another task
  - ${env}
  - ${interpreter}
  - ${program}
  - ${args_no_hyphens}
