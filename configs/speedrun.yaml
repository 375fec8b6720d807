# To a validation loss of 1.88 on tiny Shakespeare in seconds. Give the text as data.path and data.val_path.
task:
  _target_: template.tasks.lm.LanguageModelTask
  context: 64
  first_context: 8 # early steps are short, and so cheap
  muon_lr: 0.04

model:
  _target_: template.models.gpt.GPT
  width: 64
  depth: 1
  heads: 2
  expansion: 2

data:
  path: null # null is Python's own manual
  val_fraction: 0.1

optim:
  lr: 3e-2
  betas: [0.7, 0.95]
  weight_decay: 0

train:
  steps: 170
  batch_size: 32

schedule:
  kind: wsd
  warmup: 0
  decay: 0.6

ema:
  decay: null

eval:
  every: 1000
