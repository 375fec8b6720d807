seed: 0
run:
  dir: tests/releases/v0_4/runs/stream-finished
  time_limit: null
  allow_changes: false
  branch_from: null
  replay: null
task:
  _target_: template.tasks.lm.LanguageModelTask
  column: text
  tokenizer: null
  context: 8
  stride: null
  first_context: null
  muon_lr: 0.02
  muon_weight_decay: 0.0
  prompt: '

    '
  sample_length: 5
model:
  _target_: template.models.gpt.GPT
  width: 8
  depth: 1
  heads: 2
  pairs: 16
data:
  path: tests/releases/v0_3/data/shards
  target: label
  val_path: null
  test_path: null
  val_fraction: 0.1
  workers: 0
  worker_start: auto
  streaming: true
  shuffle_buffer: 12
  lanes: 2
  max_bad_examples: 0
optim:
  _target_: torch.optim.AdamW
  lr: 0.02
  weight_decay: 0.0
train:
  steps: 14
  epochs: null
  time: null
  rollouts: null
  batch_size: 10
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
  kind: wsd
  warmup: 0.02
  decay: 0.6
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
