# Every run starts from this file. Each --config is laid over it, and then each key=value.
# `python train.py --help` lists all keys.

seed: 0 # everything random follows from it

run:
  dir: null # the run folder, which the same command continues; null makes a new one in runs/
  time_limit: null # save and stop this launch after 90s, 20m or 4h

task:
  _target_: template.tasks.table.TableTask # a new _target_ starts its section afresh

model:
  _target_: template.models.mlp.MLP # any nn.Module; the other keys are its arguments
  width: 128
  depth: 2

data:
  path: data/digits.csv # your data, which the task reads
  # tables: begin
  target: label # the column to predict
  # tables: end
  val_path: null # validation data; without it, val_fraction is held out
  val_fraction: 0.2
  workers: 0 # loader processes for each rank

optim:
  _target_: torch.optim.AdamW # any torch optimizer
  lr: 6e-3 # the peak rate
  # weight_decay: 0.1 # not on biases and norm weights, unless train.decay_all is true
  # tables: begin
  # Unset, the table task sets the decay by the table's size.
  # tables: end

train:
  steps: 1000 # or epochs, or time
  batch_size: 64 # examples in one update, over all processes
  micro_batch_size: null # the most in one forward pass, or auto; it changes memory, not the result
  precision: auto # fp32, bf16 or fp16
  compile: false

schedule:
  # kind: cosine # or linear, constant, wsd (warmup, stable, decay), none. Unset, a task's own scheduler wins
  warmup: 0.05 # a share of training, or a number of steps

clip:
  mode: auto # AutoClip; or norm, or none

ema:
  decay: 0.99 # null turns the average off

eval:
  every: 200 # steps
  splits: [val] # or [val, test], or [] for no validation

checkpoint:
  every: 500
  keep: 2 # the newest
  best_metric: val/loss # the best by this is kept too

log:
  every: 10

wandb:
  mode: auto # online with a login and offline without; or disabled
