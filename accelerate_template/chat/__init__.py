"""Fine-tuning and post-training of a pretrained language model. A task starts from `ChatTask`, in task.py."""
