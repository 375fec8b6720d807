"""Tasks, data, run folders and utilities for the loop in train.py."""

import os
import signal
import sys
from pathlib import Path

# Importing torch takes seconds. Until `run_script` takes over, Ctrl-C ends a script quietly, and SIGUSR1 waits.
_script = Path(sys.argv[0]).resolve()
_is_ours = _script.parent == Path(__file__).resolve().parents[1]
if _is_ours and _script.stem in ("train", "eval", "export", "plan", "predict", "report", "sweep"):
    signal.signal(signal.SIGINT, lambda *_: os._exit(130))
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR1])
# compat: begin

from .compat import old_places  # noqa: E402, F401

# compat: end
