"""The arguments that the scripts share."""

import argparse
from typing import NoReturn

from .errors import UserError

WEIGHT_KINDS = ("final", "best", "ema", "best-ema")


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message}; see {self.prog} --help")

    def add_overrides(self, help: str) -> None:
        self.add_argument("overrides", nargs="*", default=[], metavar="key=value", help=help)

    def add_weights(self) -> None:
        self.add_argument("--weights", choices=WEIGHT_KINDS, default="final")

    def add_config_files(self) -> None:
        self.add_argument(
            "--config", action="append", default=[], metavar="FILE", help="laid over configs/default.yaml; may repeat"
        )
