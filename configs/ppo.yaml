# Proximal policy optimisation: see docs/examples.md. It needs the `ppo` extra.
task:
  _target_: template.tasks.ppo.PPO
  environment: CartPole-v1 # or any other, with discrete or continuous actions

model:
  width: 64 # of the actor and of the critic

data:
  path: null

optim:
  _target_: torch.optim.Adam
  lr: 1e-3

train:
  rollouts: 80
  batch_size: 256

schedule:
  kind: linear
  warmup: 0

clip:
  mode: norm
  max_norm: 0.5

ema:
  decay: null

eval:
  every: 500

checkpoint:
  best_metric: val/return

log:
  every: 40
