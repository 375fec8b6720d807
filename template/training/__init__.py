"""The parts of a step that train.py calls."""
