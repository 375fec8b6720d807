"""`old.py SCRIPT ...` runs a script with the released task files in place of today's."""

import runpy
import sys
from pathlib import Path

import template.tasks

template.tasks.__path__[:] = [str(Path(__file__).with_name("tasks"))]
sys.argv.pop(0)
runpy.run_path(sys.argv[0], run_name="__main__")
