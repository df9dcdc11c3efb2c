"""The arguments of the commands that use a saved run, or write a table."""

import argparse
from pathlib import Path
from typing import Any


def add_run_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run", metavar="RUN", help="the folder that `train` wrote, or its id on the Hub")
    parser.add_argument("--revision", help="the branch, tag or commit of a RUN on the Hub")
    parser.add_argument("--token", help="a Hub token (default: HF_TOKEN, or that of `hf auth login`)")
    parser.add_argument("--trust_remote_code", action="store_true", help="run the Python code that came with RUN")


def loading_options(args: argparse.Namespace) -> dict[str, Any]:
    """For `from_pretrained` and `pipeline`."""
    return {"revision": args.revision, "token": args.token, "trust_remote_code": args.trust_remote_code}


def add_inference_arguments(parser: argparse.ArgumentParser) -> None:
    add_run_argument(parser)
    parser.add_argument(
        "file", type=Path, metavar="FILE", help="CSV, TSV, JSON, Parquet, Excel, CoNLL or a saved dataset"
    )
    parser.add_argument("--device", help="such as cpu or cuda:0 (default: an accelerator, if there is one)")
    parser.add_argument("--batch_size", type=positive, metavar="ROWS", help="rows per forward pass")


def add_output_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--output", type=Path, required=True, help="a .csv, .tsv or .jsonl file to write")
    parser.add_argument("--overwrite", action="store_true", help="replace the output if it exists")


def add_tasks_argument(parser: argparse.ArgumentParser, meaning: str, *, required: bool = False) -> None:
    parser.add_argument("--task", nargs="+", action="extend", required=required, metavar="NAME", help=meaning)


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number above 0")
    return int(text)
