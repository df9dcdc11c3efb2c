"""Read a recipe or data files as `train` would, describe the data and list every problem. Trains nothing."""

import argparse
import logging

from ..errors import raise_together
from .console import library_messages
from .recipes import add_recipe_arguments, given_recipe
lazy from .. import recipe

add_arguments = add_recipe_arguments


def run(args: argparse.Namespace) -> None:
    given = given_recipe(args)
    with library_messages(logging.ERROR):  # the report says it all
        report = recipe.check(given)
    print(report, flush=True)
    raise_together([problem.message for problem in report.errors])
