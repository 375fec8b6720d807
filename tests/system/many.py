"""Trains several runs in one launch. The argument is a JSON list, of each run's settings."""

import json
import sys

from template.api import load_config
from template.utils import run_script
from train import train

run_script(lambda: [train(load_config(overrides=each)) for each in json.loads(sys.argv[1])])
