"""`as_if_large.py SCRIPT ...` runs a script as if small models were large. SLOW_RANK's disk takes 7 s a file.

LATE_RANK is held up before each of its syncs.
"""

import os
import runpy
import sys
import time

from safetensors.torch import load_file, save_file

from accelerate_template import files
from accelerate_template.model import large_models, tensor_files


def slowed(write, seconds=7):
    return lambda *args: time.sleep(seconds) or write(*args)


def spoiling(write):
    def spoilt(task, folder):
        write(task, folder)
        (file,) = folder.glob("*.safetensors")
        save_file({name: tensor + 1 for name, tensor in load_file(file).items()}, file, {"format": "pt"})

    return spoilt


large_models.SMALL_MODEL = large_models.SMALL_PARAMETER = int(os.environ.get("SMALL", 1000))
if os.environ.get("SLOW_RANK") == os.environ.get("RANK", ""):
    tensor_files.atomic_write = slowed(tensor_files.atomic_write)
if os.environ.get("LATE_RANK") == os.environ.get("RANK", ""):
    files.fsync = slowed(files.fsync, 0.3)
if "SPOIL_EXPORT" in os.environ:
    from accelerate_template.chat.task import ChatTask

    ChatTask._write_export = spoiling(ChatTask._write_export)
sys.argv.pop(0)
runpy.run_path(sys.argv[0], run_name="__main__")
