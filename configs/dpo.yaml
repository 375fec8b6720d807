# Trains a Hub model on preference pairs: see docs/fine-tuning.md. It needs the `finetune` extra.
task:
  _target_: template.tasks.dpo.DPO
  beta: 0.1
  # lora_rank: 8 # with optim.lr near 3e-4; without it, all weights train

model:
  _target_: accelerate_template.chat.models.pretrained
  name: distilbert/distilgpt2 # or a folder

data:
  path: data/preferences.jsonl

optim:
  lr: 1e-5
  weight_decay: 0

train:
  epochs: 1
  batch_size: 8 # pairs

ema:
  decay: null

eval:
  every: 10

checkpoint:
  keep: 1

log:
  every: 1
