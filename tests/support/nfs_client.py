"""`nfs_client.py SCRIPT ...` runs a script for which, on ranks above 0, the folder SHARED behaves as over NFS.

By nfs(5), a client remembers for 30 s that a name was missing, unless it lists or changes the folder of that name.
"""

import os
import runpy
import sys
import time
from pathlib import Path

SHARED, REMEMBERED = Path(os.environ["SHARED"]), 30
missed = {}  # when each path was found missing
true_stat = os.stat


def absolute(path):
    return None if isinstance(path, int) else Path(os.path.abspath(os.fsdecode(path)))


def look_up(path):
    """Goes down the path as the kernel does, and raises at the first name that is remembered as missing."""
    if (whole := absolute(path)) and whole.is_relative_to(SHARED):
        for step in [*reversed(whole.parents), whole]:
            if time.monotonic() < missed.get(step, -REMEMBERED) + REMEMBERED:
                raise FileNotFoundError(2, "No such file or directory", str(whole))
            try:
                true_stat(step)
            except FileNotFoundError:
                missed[step] = time.monotonic()
                return


def watch(event, arguments):
    if event in ("os.listdir", "os.scandir", "os.mkdir") and (path := absolute(arguments[0] or ".")):
        folder = path.parent if event == "os.mkdir" else path
        for name in [name for name in list(missed) if name.parent == folder]:
            missed.pop(name, None)
    elif event == "open" and not arguments[2] & os.O_CREAT:
        look_up(arguments[0])


if int(os.environ["RANK"]):
    os.stat = lambda path, **options: look_up(path) or true_stat(path, **options)
    sys.addaudithook(watch)
sys.argv.pop(0)
runpy.run_path(sys.argv[0], run_name="__main__")
