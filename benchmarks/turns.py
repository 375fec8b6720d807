"""`python -m benchmarks.turns MODEL LOOP RUN_DIR` prints the milliseconds of that loop's step, and the bare loop's.

The two take short turns in one process, as a shared machine's speed drifts by a tenth from one launch to the next.
"""

import os
import sys
from collections.abc import Iterator
from contextlib import redirect_stdout
from typing import Any
from unittest.mock import patch

from train import train

from .measuring import QUIET
from .peers import GPT_BATCH, seconds_for, steps_of
from accelerate_template import is_main_process, load_config
from accelerate_template.distributed.group import all_reduce_numbers
from accelerate_template.run.run import Run

STEPS, TURN = {"mlp": 4000, "gpt": 100}, {"mlp": 100, "gpt": 5}
CONFIGS = {"mlp": [], "gpt": ["configs/lm.yaml"]}
SETTINGS = {"mlp": [], "gpt": ["task.muon_lr=null", "optim.lr=1e-3", f"train.batch_size={GPT_BATCH}"]}


class BareLoop:
    def __init__(self, kind: str) -> None:
        self.steps, self.turn, self.seconds = steps_of(kind, "bare", STEPS[kind]), TURN[kind], 0.0

    def take_turn(self) -> None:
        """Of several processes, the others wait."""
        if is_main_process():
            self.seconds += seconds_for(self.steps, self.turn)
        all_reduce_numbers([0])


def seconds_of_train_py(kind: str, folder: str, bare: BareLoop) -> float:
    batches = Run.batches

    def in_turns(run: Run) -> Iterator[Any]:
        for step, batch in enumerate(batches(run)):
            if step % bare.turn == 0:
                with run.untimed():
                    bare.take_turn()
            yield batch

    config = load_config(CONFIGS[kind], [*QUIET, *SETTINGS[kind], f"train.steps={STEPS[kind]}", f"run.dir={folder}"])
    with patch.object(Run, "batches", in_turns), redirect_stdout(sys.stderr):
        return train(config)["train_seconds"]


def seconds_of_a_peer(kind: str, loop: str, bare: BareLoop) -> float:
    steps, seconds = steps_of(kind, loop, STEPS[kind]), 0.0
    for _ in range(STEPS[kind] // bare.turn):
        bare.take_turn()
        seconds += seconds_for(steps, bare.turn)
    return seconds


if __name__ == "__main__":
    kind, loop, folder = sys.argv[1:]
    bare = BareLoop(kind)
    seconds = seconds_of_train_py(kind, folder, bare) if loop == "ours" else seconds_of_a_peer(kind, loop, bare)
    if is_main_process():
        print(seconds / STEPS[kind] * 1e3, bare.seconds / STEPS[kind] * 1e3, flush=True)
    all_reduce_numbers([0])
    os._exit(0)  # gloo's threads can abort an orderly exit
