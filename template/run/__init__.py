"""A run's folder, checkpoints, signals and output."""
