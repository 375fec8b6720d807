"""`as_if_large.py SCRIPT ...` runs a script as if small models were large. SLOW_RANK's disk takes 7 s a file.

LATE_RANK is held up before each of its syncs.
"""

import os
import runpy
import sys
import time

from accelerate_template import files
from accelerate_template.model import large_models, tensor_files


def slowed(write, seconds=7):
    return lambda *args: time.sleep(seconds) or write(*args)


large_models.SMALL_MODEL = large_models.SMALL_PARAMETER = int(os.environ.get("SMALL", 1000))
if os.environ.get("SLOW_RANK") == os.environ.get("RANK", ""):
    tensor_files.atomic_write = slowed(tensor_files.atomic_write)
if os.environ.get("LATE_RANK") == os.environ.get("RANK", ""):
    files.fsync = slowed(files.fsync, 0.3)
sys.argv.pop(0)
runpy.run_path(sys.argv[0], run_name="__main__")
