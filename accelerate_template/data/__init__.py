"""From a dataset and a seed to this rank's micro-batches."""
