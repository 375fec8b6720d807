"""Tells the hooks where this repository is, however cookiecutter or cruft came by it."""

import os

from jinja2 import Environment
from jinja2.ext import Extension


class Repository(Extension):
    def __init__(self, environment: Environment) -> None:
        super().__init__(environment)
        environment.globals["repository"] = os.getcwd  # hooks are rendered from there
