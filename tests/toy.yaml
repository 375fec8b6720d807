task:
  _target_: tests.toy.Toy
model:
  _target_: tests.toy.Net
data:
  path: null
optim:
  lr: 1e-2
train:
  steps: 40
  batch_size: 50
eval:
  every: 10
checkpoint:
  every: 10
log:
  every: 1
