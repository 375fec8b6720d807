"""Trains several runs in one launch. The argument is a JSON list, of each run's settings."""

import json
import sys

from train import train

from accelerate_template import load_config, run_script

run_script(lambda: [train(load_config(overrides=each)) for each in json.loads(sys.argv[1])])
