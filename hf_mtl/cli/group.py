"""Choose which tasks should share a model, within a budget of models, and write a recipe for each."""

import argparse
from contextlib import nullcontext

from .console import trial_messages
from .recipes import add_recipe_arguments, given_recipe
from .settings import given_settings
lazy from ..analysis.group import group
lazy from ..reporting.summaries import grouping_summary

_OPTIONS = ("budget", "method", "losses", "measure", "cheap_model", "cheap_cost")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--budget", type=float, required=True, metavar="N", help="total cost; one model costs 1")
    parser.add_argument("--method", help="full, esa, hoa (default; full with --losses), pace, tag or tag_first_order")
    parser.add_argument("--losses", metavar="FILE", help="your own table of losses; INPUT is then optional")
    parser.add_argument("--measure", default="loss", help="what to add up over the tasks: loss (default) or score")
    parser.add_argument("--cheap_model", metavar="MODEL", help="a smaller model, which a task may have to itself")
    parser.add_argument("--cheap_cost", type=float, default=0.5, metavar="COST", help="its cost (default: 0.5)")
    add_recipe_arguments(parser, required=False)


def run(args: argparse.Namespace) -> None:
    given, settings = (given_recipe(args), {}) if args.inputs else (None, given_settings(args))
    with nullcontext() if args.losses else trial_messages():
        grouping = group(given, **{name: getattr(args, name) for name in _OPTIONS}, **settings)
    print(*grouping_summary(grouping), f"Saved to {grouping['output_dir']}", sep="\n")
