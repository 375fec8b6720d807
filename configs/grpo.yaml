# Trains a Hub model on a reward that you write: see docs/fine-tuning.md. It needs the `finetune` extra.
task:
  _target_: template.tasks.grpo.GRPO
  reward: template.tasks.grpo.only_the_answer
  prompts: 4
  group_size: 8
  max_new_tokens: 16
  lora_rank: 8 # null trains all weights, with optim.lr near 1e-5

model:
  _target_: accelerate_template.chat.models.pretrained
  name: HuggingFaceTB/SmolLM2-135M-Instruct # or a folder
  # dtype: bf16 # with LoRA on a GPU, this saves casting the base for each token

data:
  path: data/questions.jsonl

optim:
  lr: 5e-4
  weight_decay: 0

train:
  rollouts: 30
  batch_size: 32 # completions; with a whole rollout in each, every step is on-policy

schedule:
  kind: constant
  warmup: 0

clip:
  mode: norm

ema:
  decay: null

eval:
  every: 10

checkpoint:
  every: 10
  keep: 1
  best_metric: val/reward

log:
  every: 1
