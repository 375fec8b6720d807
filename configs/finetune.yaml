# Fine-tunes a Hub model on chats, pairs or text: see docs/fine-tuning.md. It needs the `finetune` extra.
task:
  _target_: template.tasks.finetune.FinetuneTask
  # lora_rank: 8 # with optim.lr near 1e-3; without it, all weights train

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
