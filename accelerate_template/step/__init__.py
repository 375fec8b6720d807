"""What acts on a task: its splits, gradients, optimizers, evaluation and trained weights."""
