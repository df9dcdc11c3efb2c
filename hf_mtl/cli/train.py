"""Train on a recipe or on data files, then evaluate and save."""

import argparse
from collections.abc import Mapping, Sequence

from .console import library_messages
from .recipes import add_recipe_arguments, given_recipe
lazy from .. import recipe
lazy from ..reporting.logs import by_task

add_arguments = add_recipe_arguments


def run(args: argparse.Namespace) -> None:
    given = given_recipe(args)
    with library_messages():
        trainer, metrics = recipe.run(given)
    if trainer.is_world_process_zero():
        print(score_table([task.name for task in trainer.tasks], metrics))
        print(f"Saved to {trainer.args.output_dir}")


def score_table(tasks: Sequence[str], metrics: Mapping[str, float]) -> str:
    """One line per task, with its test scores, or failing those its validation scores."""
    width = max(map(len, ["task", *tasks]))
    lines = [f"\n{'task':{width}}  {'data':10}  scores"]
    splits = [by_task(metrics, tasks, prefix) for prefix in ("test_", "eval_")]
    for task in tasks:
        test, validation = (
            "  ".join(f"{name} {value:.4f}" for name, value in scores.get(task, {}).items()) for scores in splits
        )
        split = "test" if test else "validation" if validation else "none"
        lines.append(f"{task:{width}}  {split:10}  {test or validation or 'give validation or test data for scores'}")
    return "\n".join(lines)
