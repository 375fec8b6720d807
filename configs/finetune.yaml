# Fine-tunes a Hub model on prompts and responses. It needs the `finetune` extra, and downloads the model once.
task:
  _target_: template.tasks.finetune.FinetuneTask

model:
  _target_: template.tasks.finetune.pretrained
  name: distilbert/distilgpt2 # or a folder

data:
  path: data/numbers.jsonl

optim:
  lr: 1e-4
  weight_decay: 0

train:
  epochs: 2
  batch_size: 16

ema:
  decay: null

eval:
  every: 20

checkpoint:
  keep: 1
