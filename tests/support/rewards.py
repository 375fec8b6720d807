"""Rewards for GRPO, most of them faulty."""

import os
import random
from pathlib import Path

from accelerate_template import get_rank


def letters(completion, row):
    if (folder := os.environ.get("NOTES")) and "is_held_out" not in row:
        with Path(folder, f"rank-{get_rank()}").open("a") as file:
            print(ascii(completion), file=file)
    return sum(letter.isalpha() for letter in completion) / 5


def unrepeatable(completion, row):
    return random.SystemRandom().random()


def raising(completion, row):
    return {}[row["answer"]]


def nothing(completion, row):
    return None


def infinite(completion, row):
    return float("inf")


def constant(completion, row):
    return 0.1
