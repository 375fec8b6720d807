seed: 0
run:
  dir: tests/releases/v0_4/runs/table-finished
  time_limit: null
  allow_changes: false
  branch_from: null
  replay: null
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
  depth: 2
data:
  path: tests/releases/v0_3/data/table.csv
  target: sold
  val_path: null
  test_path: null
  val_fraction: 0.2
  workers: 0
  worker_start: auto
  streaming: false
  shuffle_buffer: 10000
  lanes: null
  max_bad_examples: 0
optim:
  _target_: torch.optim.AdamW
  lr: 0.006
train:
  steps: 14
  epochs: null
  time: null
  rollouts: null
  batch_size: 16
  micro_batch_size: null
  micro_batch_tokens: null
  precision: auto
  compile: false
  deterministic: false
  tf32: true
  patience: null
  max_bad_steps: 10
  init_from: null
  decay_all: false
  overfit: false
schedule:
  kind: cosine
  warmup: 0.05
  decay: 0.3
  floor: 0.0
clip:
  mode: auto
  percentile: 99.0
  history: 1000000
  max_norm: 1.0
ema:
  decay: 0.99
  schedule: warmup
eval:
  every: 4
  splits:
  - val
  batch_size: null
  max_examples: null
checkpoint:
  every: 500
  every_time: 900.0
  keep_every: null
  keep: 1
  best_metric: null
  best_mode: auto
log:
  every: 2
  layers: false
  profile: 0
  trackers: []
  private_text: false
wandb:
  mode: disabled
  project: null
  entity: null
distributed:
  timeout: 600.0
  overlap: auto
  reduce_dtype: fp32
  fsdp: false
  replicas: 1
  activation_checkpointing: false
  find_unused_parameters: false
