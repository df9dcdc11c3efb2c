"""Train each task alone and together in several ways, over seeds, and say what helped."""

import argparse
from typing import Any

from ..errors import UserError
from .console import trial_messages
from .recipes import add_recipe_arguments, given_recipe
lazy from ..analysis.compare import compare
lazy from ..recipe.yaml_files import parse_yaml
lazy from ..reporting.summaries import comparison_summary


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--seeds", type=int, default=3, metavar="N", help="how many seeds (default: 3)")
    parser.add_argument(
        "--variant",
        action="append",
        metavar="NAME=SETTINGS",
        help="such as 'mgda={gradient_method: mgda}'; repeat it for more (default: a few that suit the tasks)",
    )
    parser.add_argument("--baseline", metavar="NAME", help="the variant that verdicts compare with (default: alone)")
    add_recipe_arguments(parser)


def run(args: argparse.Namespace) -> None:
    given, variants = given_recipe(args), args.variant and _variants(args.variant)
    with trial_messages():
        comparison = compare(given, variants=variants, seeds=args.seeds, baseline=args.baseline)
    print(*comparison_summary(comparison), f"Saved to {comparison['output_dir']}", sep="\n")


def _variants(words: list[str]) -> dict[str, Any]:
    variants = {}
    for name, equals, settings in (word.partition("=") for word in words):
        if not name or not equals or name in variants:
            raise UserError("Give each --variant a name of its own and its settings: 'mgda={gradient_method: mgda}'.")
        variants[name] = parse_yaml(settings, f"--variant {name}")
    return variants
