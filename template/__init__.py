"""Tasks, data, run folders and utilities for the loop in train.py."""
