"""`pausing.py SCRIPT ...` runs a script whose second save hangs, and says so. PAUSE_IN is `write` or `clean-up`."""

import itertools
import os
import runpy
import shutil
import sys
import time
import types

from accelerate_template.store import checkpoint


def pausing(function):
    calls = itertools.count(1)

    def paused(*args):
        if next(calls) == 2:
            print("paused", flush=True)
            time.sleep(1000)
        return function(*args)

    return paused


if os.environ["PAUSE_IN"] == "write":  # the tensors are there, and the checksums not yet
    checkpoint.write_manifest = pausing(checkpoint.write_manifest)
elif os.environ["PAUSE_IN"] == "clean-up":  # an old checkpoint has lost its name
    checkpoint.shutil = types.SimpleNamespace(**vars(shutil) | {"rmtree": pausing(shutil.rmtree)})
sys.argv.pop(0)
runpy.run_path(sys.argv[0], run_name="__main__")
