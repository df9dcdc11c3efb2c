"""Print how alike the tasks' inputs are to the model, and SVD task weights, as JSON. Trains nothing."""

import argparse
import json

from .console import library_messages
from .recipes import add_recipe_arguments, given_recipe
lazy from ..analysis import covariance
lazy from ..checks import enforce
lazy from ..recipe import prepare


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_recipe_arguments(parser)
    parser.add_argument("--rank", type=int, default=1, help="directions that the tasks share (default: 1)")
    parser.add_argument("--rows", type=int, default=1000, help="training rows read of each task (default: 1000)")


def run(args: argparse.Namespace) -> None:
    given = given_recipe(args)
    with library_messages():
        prepared = prepare(given)
        enforce(prepared.problems)
        assert prepared.config is not None
        samples = covariance.sample_features(
            prepared.model,
            prepared.data["train"],
            prepared.tasks,
            rows=args.rows,
            max_length=prepared.config.max_length,
            model_init_kwargs=prepared.config.model_init_kwargs,
        )
    weights = covariance.task_weights(samples, args.rank)
    print(json.dumps({"similarity": covariance.task_similarities(samples), "weights": weights}, indent=2))
