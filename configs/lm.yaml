# A compact GPT on any text, by characters or with task.tokenizer=openai-community/gpt2.
task:
  _target_: template.tasks.lm.LanguageModelTask
  context: 64

model:
  _target_: template.models.gpt.GPT
  width: 96
  depth: 2
  heads: 3

data:
  path: null # your text; null is Python's own manual
  val_fraction: 0.1

optim:
  lr: 2e-2 # for embeddings and the output; Muon moves the blocks
  weight_decay: 0

train:
  steps: 600
  batch_size: 32

schedule:
  kind: wsd
  warmup: 0.02
  decay: 0.6
