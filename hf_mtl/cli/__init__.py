"""The `hf-mtl` program. Commands import the library only when they run, so that `--help` is immediate."""

import argparse
import io
import signal
import sys
from collections.abc import Sequence

from .. import __version__
from ..errors import UserError
from ..redaction import masked
from . import audit, check, clean, compare, drop, evaluate, export, group, predict, push, report, similarity, train
from .settings import accept_settings

COMMANDS = {
    module.__name__.rpartition(".")[2]: module
    for module in (
        *(train, check, evaluate, predict, export, drop, push),
        *(audit, clean, compare, group, similarity, report),
    )
}
_TAKING_SETTINGS = (train, check, audit, clean, compare, group, similarity)


def main(argv: Sequence[str] | None = None) -> int:
    """Run one command and return its exit status: 0, 2 for a mistake that the user can put right, or Ctrl-C's 130."""
    argv = sys.argv[1:] if argv is None else argv
    parser = argparse.ArgumentParser(
        prog="hf-mtl",
        description="Fine-tune one model on several tasks. To try it: hf-mtl train quickstart",
        allow_abbrev=False,
    )
    parser.add_argument("--version", action="version", version=f"%(prog)s {__version__}")
    commands = parser.add_subparsers(dest="command", required=True)
    for name, module in COMMANDS.items():
        command = commands.add_parser(name, help=module.__doc__, description=module.__doc__, allow_abbrev=False)
        module.add_arguments(command)
        if module in _TAKING_SETTINGS:
            accept_settings(command, argv)
    args = parser.parse_args(argv)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # the console's encoding may lack a task's name
    try:
        COMMANDS[args.command].run(args)
    except UserError as error:
        print(f"hf-mtl {args.command}: error: {masked(str(error))}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        print(f"hf-mtl {args.command}: interrupted", file=sys.stderr)
        return 128 + signal.SIGINT
    return 0
