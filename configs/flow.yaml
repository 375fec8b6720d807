# Flow matching on a folder of images. Each evaluation draws a grid of samples into the run's media/.
task:
  _target_: template.tasks.flow.FlowTask

model:
  _target_: template.models.unet.UNet
  width: 32

data:
  path: null # your folder, with a subfolder for each class; null draws the digits as images

optim:
  lr: 3e-3

train:
  steps: 1000
  batch_size: 64

ema:
  decay: 0.995

eval:
  every: 500
  max_examples: 1000
