"""Improve a counterfactual sampling policy by training again and again."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..errors import UserError
from ..recipe import Recipe, run
from ..sampling.counterfactual import Counterfactual
from ..sampling.draw_log import read_draws
from ..storage.run_folder import already_holds_run, earlier_run


@dataclass(frozen=True)
class Round:
    folder: Path
    probabilities: dict[str, float]  # the policy that it was trained with
    metrics: dict[str, float]


def improve_policy(recipe: Recipe, rounds: int = 2, *, entropy: float = 0.2, draws: int | None = None) -> list[Round]:
    """Train with uniform sampling, then `rounds` times from scratch, each with the policy fitted to the run before.

    The runs go to `round-0`, `round-1`… under the recipe's `output_dir`, and all take as many steps as the first.
    """
    if rounds < 1:
        raise UserError(f"rounds must be at least 1, not {rounds}.")
    Counterfactual(entropy=entropy, draws=draws)  # refuses bad options now, not after the first run
    config = recipe.build_config()
    folders = [Path(config.output_dir, f"round-{number}") for number in range(rounds + 1)]
    for folder in () if config.overwrite_output_dir else folders:
        if earlier_run(folder):
            raise already_holds_run(folder)
    sampler: dict[str, Any] = {"name": "uniform", "draws": draws}
    finished = []
    for folder in folders:
        trainer, metrics = run(recipe.override(output_dir=str(folder), sampler=sampler))
        finished.append(Round(folder, {draw.task: draw.probability for draw in read_draws(folder)}, metrics))
        # An epoch's length depends on the policy, and rounds of unequal length could not be compared.
        recipe = recipe.override(max_steps=trainer.run.schedule_steps)
        sampler = {"name": "counterfactual", "run": str(folder), "entropy": entropy, "draws": draws}
        del trainer  # two models need not fit in memory
    return finished
