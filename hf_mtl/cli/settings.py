"""Flags named after `MultiTaskConfig`'s fields, accepted without importing it."""

import argparse
import contextlib
import re
from collections.abc import Sequence
from typing import Any

lazy from ..recipe.yaml_files import parse_yaml

_PREFIX = "setting:"
_WORDS = {"true": True, "false": False, "null": None}


def accept_settings(parser: argparse.ArgumentParser, argv: Sequence[str]) -> None:
    """Let `parser` take every flag in `argv` that it does not know. The recipe checks their names and types."""
    for word in argv:
        if flag := re.match(r"--(\w[\w-]*)(?==|$)", word):
            with contextlib.suppress(argparse.ArgumentError):  # raised for a flag that the parser already has
                parser.add_argument(
                    flag[0],
                    dest=_PREFIX + flag[1].replace("-", "_"),
                    nargs="?",
                    const="true",
                    default=argparse.SUPPRESS,
                    help=argparse.SUPPRESS,
                )


def given_settings(args: argparse.Namespace) -> dict[str, Any]:
    texts = {key.removeprefix(_PREFIX): text for key, text in vars(args).items() if key.startswith(_PREFIX)}
    return {name: flag_value(name, text) for name, text in texts.items()}


def flag_value(name: str, text: str) -> Any:
    # Numbers stay text until the field's type is known, so that `--run_name 007` keeps its zeros.
    return parse_yaml(text, f"--{name}") if text.startswith(("{", "[")) else _WORDS.get(text.lower(), text)
