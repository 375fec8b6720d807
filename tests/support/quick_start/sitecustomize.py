"""On the tests' PYTHONPATH. Collecting torch's objects, as they come and on the way out, takes a third of a launch."""

import atexit
import gc
import os

gc.set_threshold(50_000)
if "ORDINARY_EXIT" not in os.environ:
    atexit.register(gc.freeze)
