"""On the tests' PYTHONPATH. Collecting torch's objects on the way out takes a fifth of a short launch."""

import atexit
import gc

atexit.register(gc.freeze)
