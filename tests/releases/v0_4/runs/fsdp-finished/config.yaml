seed: 0
run:
  dir: tests/releases/v0_4/runs/fsdp-finished
  time_limit: null
  allow_changes: false
  branch_from: null
  replay: null
task:
  _target_: tests.releases.partly_frozen.PartlyFrozen
model:
  _target_: template.models.mlp.MLP
  width: 128
  depth: 2
data:
  path: null
  target: label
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
  lr: 0.02
train:
  steps: 30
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
  percentile: 10.0
  history: 1000000
  max_norm: 1.0
ema:
  decay: 0.99
  schedule: warmup
eval:
  every: 10
  splits:
  - val
  batch_size: null
  max_examples: null
checkpoint:
  every: 500
  every_time: null
  keep_every: null
  keep: 1
  best_metric: val/loss
  best_mode: auto
log:
  every: 5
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
  fsdp: true
  replicas: 1
  activation_checkpointing: false
  find_unused_parameters: false
