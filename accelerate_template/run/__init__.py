"""One launch of train.py."""
