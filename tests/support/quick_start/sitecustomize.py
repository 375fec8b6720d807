"""On the tests' PYTHONPATH. Collecting torch's objects, as they come and on the way out, takes a third of a launch."""

import atexit
import gc

gc.set_threshold(50_000)
atexit.register(gc.freeze)
