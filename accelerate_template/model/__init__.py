"""What is done with any nn.Module: its tensors, files, metrics, and copies on several ranks."""
