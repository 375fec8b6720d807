# Soft actor-critic. It needs the `sac` extra. Each step acts once in the environment, and updates once.
task:
  _target_: template.tasks.sac.SoftActorCritic
  environment: Pendulum-v1 # or any other with continuous actions
  discount: 0.98 # these two suit its short episodes
  tau: 0.02

model:
  width: 128 # of the actor and of each critic

data:
  path: null

optim:
  _target_: torch.optim.Adam
  lr: 2e-3

train:
  steps: 6000
  batch_size: 256

schedule:
  kind: wsd
  warmup: 0

clip:
  mode: none

ema:
  decay: null # the task has its own EMA, as the target critics

eval:
  every: 1000

checkpoint:
  every: 1000
  best_metric: val/return

log:
  every: 100
