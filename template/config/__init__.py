"""Layered, typed and strict configuration."""

from .command_line import parse_command_line
from .layers import flatten
from .loading import load_config
from .schema import Config, Section

__all__ = ["Config", "Section", "flatten", "load_config", "parse_command_line"]
