"""The arguments of the commands that write a table."""

import argparse
from pathlib import Path


def add_output_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--output", type=Path, required=True, help="a .csv, .tsv or .jsonl file to write")
    parser.add_argument("--overwrite", action="store_true", help="replace the output if it exists")
