seed: 0
run:
  dir: runs/format-1
  time_limit: null
  allow_changes: false
task:
  _target_: template.tasks.table.TableTask
  kind: auto
  ignore: []
  categorical: []
  max_categories: 100
  prior: 1500.0
model:
  _target_: template.models.mlp.MLP
  width: 4
  depth: 1
data:
  path: data/digits.csv
  target: label
  val_path: null
  val_fraction: 0.2
  workers: 0
  streaming: false
  shuffle_buffer: 10000
optim:
  _target_: torch.optim.AdamW
  lr: 0.006
train:
  steps: 20
  epochs: null
  time: null
  batch_size: 64
  micro_batch_size: null
  precision: auto
  compile: false
  deterministic: false
  tf32: true
  patience: null
  max_bad_steps: 10
  init_from: null
  overfit: false
schedule:
  kind: cosine
  warmup: 0.05
  decay: 0.3
  floor: 0.0
clip:
  mode: auto
  percentile: 10.0
  history: 1000000
  max_norm: 1.0
ema:
  decay: 0.99
  schedule: warmup
eval:
  every: 6
checkpoint:
  every: 500
  keep: 1
  best_metric: val/loss
  best_mode: auto
log:
  every: 5
  profile: 0
wandb:
  mode: disabled
  project: null
  entity: null
distributed:
  timeout: 600.0
  fsdp: false
  activation_checkpointing: false
  find_unused_parameters: false
