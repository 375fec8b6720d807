"""Your tasks, your models and the utility module."""

import os
import signal
import sys
from pathlib import Path

# Importing torch takes seconds. Until train.py takes over, Ctrl-C ends it quietly, and SLURM's SIGUSR1 waits.
if Path(sys.argv[0]).resolve() == Path(__file__).resolve().parents[1] / "train.py":
    signal.signal(signal.SIGINT, lambda *_: os._exit(130))
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR1])

from accelerate_template import register_project

register_project(__name__, __file__)
