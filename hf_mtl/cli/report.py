"""Write one self-contained HTML page for a run, a comparison or a grouping."""

import argparse
from pathlib import Path

lazy from ..reporting.page import report


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run", type=Path, metavar="RUN", help="the folder that `train`, `compare` or `group` wrote")
    parser.add_argument("--output", type=Path, metavar="FILE", help="the page to write (default: RUN/report.html)")


def run(args: argparse.Namespace) -> None:
    print(f"Wrote {report(args.run, args.output)}")
