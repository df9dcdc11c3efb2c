"""The command line of a benchmark whose tables are the public methods of a class."""

import argparse
import logging
import warnings
from collections.abc import Iterable
from typing import Any

import datasets
import numpy as np
import torch
import transformers

from .cases import MODELS, Case


def _cell(value: Any) -> str:
    if isinstance(value, Case):
        return f"{value.name}, {value.size}"
    return f"{value:.1f}" if isinstance(value, float) else value


def print_table(tables: type, description: str | None, tasks: Iterable[str]) -> None:
    """`tables` is made of a model, a number of seeds and tasks' names. Each method gives a header, then rows."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("table", choices=[name for name in vars(tables) if not name.startswith("_")])
    parser.add_argument("tasks", nargs="*", metavar="TASK", help=f"of {', '.join(tasks)}")
    parser.add_argument("--model", choices=MODELS, default="tiny")
    parser.add_argument("--seeds", type=int, default=3)
    options = parser.parse_args()
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    datasets.disable_progress_bars()
    transformers.logging.disable_progress_bar()
    rows = getattr(tables(options.model, options.seeds, options.tasks), options.table)()
    header, shown = next(rows), []
    print(f"| {' | '.join(header)} |\n|---|{'--:|' * (len(header) - 1)}")
    for row in rows:
        shown.append(row)
        print(f"| {' | '.join(map(_cell, row))} |", flush=True)
    means = [float(np.mean(column)) if isinstance(column[0], float) else "" for column in zip(*shown, strict=True)]
    print(f"| **mean** | {' | '.join(map(_cell, means[1:]))} |")
