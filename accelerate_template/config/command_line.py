"""The scripts' arguments, and the list of keys that --help prints."""

import argparse
import inspect
import json
import sys
from collections.abc import Iterator, Sequence
from typing import NoReturn

from ..console import say
from ..errors import UserError
from .loading import fields_of, flat_values, load_config
from .schema import Config
from .targets import TARGETED, schema_of

WEIGHT_KINDS = ("final", "best", "ema", "best-ema")


class Parser(argparse.ArgumentParser):
    """An argument parser with the arguments that the scripts share, whose errors are one line."""

    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message}; see {self.prog} --help")

    def add_overrides(self, help: str) -> None:
        self.add_argument("overrides", nargs="*", default=[], metavar="key=value", help=help)

    def add_weights(self) -> None:
        self.add_argument("--weights", choices=WEIGHT_KINDS, default="final")

    def add_config_files(self) -> None:
        about = "laid over configs/default.yaml; may repeat"
        self.add_argument("--config", action="append", default=[], metavar="FILE", help=about)


def parse_command_line(description: str | None, argv: Sequence[str] | None = None) -> Config:
    """Returns the config of `[--config FILE]... [key=value]...`. With --help it lists every key, and exits."""
    parser = Parser(description=description, add_help=False, allow_abbrev=False)
    parser.add_argument("-h", "--help", action="store_true", help="list every key, after the files and overrides")
    parser.add_config_files()
    parser.add_overrides("laid over the files")
    args = parser.parse_intermixed_args(argv)
    config = load_config(args.config, args.overrides)
    if args.help:
        say(f"{parser.format_help()}\nkeys:")
        for key, value, meaning in _describe_keys(config):
            setting = f"{key}={value if isinstance(value, str) else json.dumps(value, default=str)}"
            say(f"  {setting:<44} {meaning}")
        sys.exit(0)
    return config


def _describe_keys(config: Config) -> Iterator[tuple[str, object, str | None]]:
    values = flat_values(config)
    for key, field in fields_of(Config):
        if key not in TARGETED:
            yield key, values[key], field.description
            continue
        section = getattr(config, key)
        yield f"{key}._target_", section["_target_"], field.description
        for name, argument in fields_of(schema_of(key, section), f"{key}."):
            if (value := values.get(name, argument.default)) is not inspect.Parameter.empty:
                yield name, value, argument.description or f"For {section['_target_'].rpartition('.')[2]}."
