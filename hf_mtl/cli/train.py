"""Train on a recipe or on data files, then evaluate and save."""

import argparse
from collections.abc import Sequence

from .console import library_messages
from .recipes import add_recipe_arguments, given_recipe
lazy from .. import recipe
lazy from ..reporting.card import Record
lazy from ..reporting.standings import remarks, standings, standings_table

add_arguments = add_recipe_arguments


def run(args: argparse.Namespace) -> None:
    given = given_recipe(args)
    with library_messages():
        trainer, _ = recipe.run(given)
    if trainer.is_world_process_zero():
        print(score_table([task.name for task in trainer.tasks], trainer.publisher.record))
        print(f"Saved to {trainer.args.output_dir}")


def score_table(tasks: Sequence[str], record: Record) -> str:
    """Each task's headline score on its test data, or failing that on validation, beside the baselines."""
    found = standings(record, tasks)
    lines = [f"\n{standings_table(found)}"] * bool(found) + remarks(found)
    if unscored := [task for task in tasks if task not in {one.task for one in found}]:
        lines.append(f"Give validation or test data for scores of {', '.join(unscored)}.")
    return "\n".join(lines)
