"""`with_tasks_of.py RELEASE SCRIPT ...` runs a script with a release's task files in place of today's."""

import runpy
import sys
from pathlib import Path

import template.tasks

template.tasks.__path__[:] = [str(Path(__file__).with_name(sys.argv[1]) / "tasks")]
del sys.argv[:2]
runpy.run_path(sys.argv[0], run_name="__main__")
