"""A config from the command line, and the list of keys behind --help."""

import inspect
import json
import sys
from collections.abc import Sequence

from ..utils import Parser, world_info_from_env
from .layers import flatten
from .loading import fields_of, load_config
from .schema import Config
from .targets import TARGETED, schema_of


def parse_command_line(description: str | None, argv: Sequence[str] | None = None) -> Config:
    parser = Parser(description=description, add_help=False, allow_abbrev=False)
    parser.add_argument("-h", "--help", action="store_true", help="list every key, after the files and overrides")
    parser.add_config_files()
    parser.add_overrides("laid over the files")
    args = parser.parse_intermixed_args(argv)
    config = load_config(args.config, args.overrides)
    if args.help:
        if world_info_from_env()[1] == 0:
            print(f"{parser.format_help()}\nkeys:\n{describe_keys(config)}")
        sys.exit(0)
    return config


def describe_keys(config: Config) -> str:
    values, rows = flatten(config.model_dump(mode="json")), []
    for key, field in fields_of(Config):
        if key not in TARGETED:
            rows.append((key, values[key], field.description))
            continue
        section = getattr(config, key)
        rows.append((f"{key}._target_", section["_target_"], field.description))
        for name, own in fields_of(schema_of(key, section), f"{key}."):
            if (value := values.get(name, own.default)) is not inspect.Parameter.empty:
                rows.append((name, value, own.description or f"For {section['_target_'].rpartition('.')[2]}."))
    shown = [
        (key, value if isinstance(value, str) else json.dumps(value, default=str), why) for key, value, why in rows
    ]
    return "\n".join(f"  {f'{key}={value}':<44} {why}" for key, value, why in shown)
