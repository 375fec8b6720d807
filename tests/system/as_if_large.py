"""`as_if_large.py SCRIPT ...` runs a script as if small models were large. SLOW_RANK's disk takes 7 s a file.

LATE_RANK is held up before each of its syncs.
"""

import os
import runpy
import sys
import time

from template.run import finishing
from template.utils import files, paging, tensor_files


def slowed(write, seconds=7):
    return lambda *args: time.sleep(seconds) or write(*args)


paging.SMALL_MODEL = finishing.SMALL_MODEL = paging.SMALL_PARAMETER = 1000
if os.environ.get("SLOW_RANK") == os.environ.get("RANK", ""):
    tensor_files.replacing = slowed(tensor_files.replacing)
if os.environ.get("LATE_RANK") == os.environ.get("RANK", ""):
    files.sync = slowed(files.sync, 0.3)
sys.argv.pop(0)
runpy.run_path(sys.argv[0], run_name="__main__")
