# To a validation loss of 1.58 on tiny Shakespeare in about a minute. Give the text as data.path and data.val_path.
task:
  _target_: template.tasks.lm.LanguageModelTask
  context: 64
  stride: 13 # so that each pass over the text cuts it differently
  muon_lr: 0.02
  muon_weight_decay: 0.02

model:
  _target_: template.models.gpt.GPT
  width: 96
  depth: 2
  heads: 3
  expansion: 3

data:
  path: null # null is Python's own manual
  val_fraction: 0.1

optim:
  lr: 2e-2
  betas: [0.8, 0.95]
  weight_decay: 0.02

train:
  steps: 1000
  batch_size: 32

schedule:
  kind: wsd
  warmup: 0
  decay: 0.6

ema:
  decay: null

eval:
  every: 500
