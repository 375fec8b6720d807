# Self-supervised learning on a folder of images. The labels serve only the probe.
task:
  _target_: template.tasks.byol.ByolTask

model:
  _target_: template.models.cnn.CNN
  batch_norm: true

data:
  path: null # your folder; null draws the digits as images

optim:
  lr: 2e-3

train:
  epochs: 5
  batch_size: 128

ema:
  decay: null # the task has its own EMA, as the target network

eval:
  every: 500

checkpoint:
  best_metric: val/probe_accuracy
