# A small CNN on a folder of images with one subfolder for each class.
task:
  _target_: template.tasks.image.ImageTask

model:
  _target_: template.models.cnn.CNN

data:
  path: null # your folder; null draws the digits as images

optim:
  lr: 4e-3
  weight_decay: 0.1

train:
  epochs: 10
  batch_size: 64

eval:
  every: 2000

checkpoint:
  every: 2000
  best_metric: val/accuracy
