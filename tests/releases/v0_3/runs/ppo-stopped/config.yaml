seed: 0
run:
  dir: tests/releases/v0_3/runs/ppo-stopped
  time_limit: null
  allow_changes: false
  branch_from: null
  replay: null
task:
  _target_: template.tasks.ppo.PPO
  environment: CartPole-v1
  environments: 3
  rollout_length: 15
  epochs: 2
  discount: 0.99
  gae_lambda: 0.95
  reward_scale: 0.1
  clip_range: 0.2
  target_kl: 0.03
  value_weight: 0.5
  entropy_weight: 0.0
  episodes: 2
model:
  _target_: template.models.mlp.MLP
  width: 4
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
optim:
  _target_: torch.optim.Adam
  lr: 0.001
train:
  steps: 14
  epochs: null
  time: null
  rollouts: null
  batch_size: 20
  micro_batch_size: null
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
  kind: linear
  warmup: 0.0
  decay: 0.3
  floor: 0.0
clip:
  mode: norm
  percentile: 10.0
  history: 1000000
  max_norm: 0.5
ema:
  decay: null
  schedule: warmup
eval:
  every: 4
  splits:
  - val
  batch_size: null
  max_examples: null
checkpoint:
  every: 500
  every_time: null
  keep_every: null
  keep: 1
  best_metric: null
  best_mode: auto
log:
  every: 2
  layers: false
  profile: 0
  trackers: []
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
