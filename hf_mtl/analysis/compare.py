"""Find out whether training tasks together helped, and which way of doing so."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from ..errors import UserError, unknown
from ..recipe import Recipe
from ..redaction import without_secrets
from ..storage.atomic_write import write_json
from ..tasks import main_score
from .intervals import CONFIDENCE, estimate, verdict
from .recipes import PLAIN_SUM, as_yaml, with_tasks, write_recipe
from .results import COMPARISON, locked_result
from .trials import Trial, Trials

ALONE, AS_WRITTEN, FINISH_ONLY = "alone", "recipe", "finish_only"
_SAME_FOR_ALL = ("seed", "data_seed", "validation_share", "output_dir", "max_steps", "num_train_epochs")


@dataclass
class _Model:
    """One recipe, and its trial under each seed."""

    recipe: Recipe
    rows: float
    trials: list[Trial] = dataclasses.field(default_factory=list)


def compare(
    recipe: Recipe | str | Path,
    *,
    variants: Mapping[str, Mapping[str, Any]] | None = None,
    seeds: int = 3,
    baseline: str | None = None,
    **settings: Any,
) -> dict[str, Any]:
    """Train each task alone, the recipe, and variants of it. Returns what it saves as `comparison.json`.

    Args:
        recipe: A recipe or its path.
        variants: The settings that each variant changes, by its name. By default a few that suit the tasks.
        seeds: How many, counting up from the recipe's. Every variant gets the same ones.
        baseline: What the verdicts compare with: `alone`, or for one task with trusted rows `finish_only`.
        settings: Override the recipe.
    """
    if seeds < 1:
        raise UserError(f"seeds must be 1 or more, not {seeds}. A verdict needs 2, and 3 to 5 are usual.")
    trials = Trials((recipe if isinstance(recipe, Recipe) else Recipe.load(recipe)).override(**settings))
    budget = trials.rows_of(trials.tasks)
    recipes = _joint_recipes(trials, _usual_variants(trials) if variants is None else variants)
    baseline = baseline or (FINISH_ONLY if FINISH_ONLY in recipes and len(trials.tasks) == 1 else ALONE)
    if baseline not in (ALONE, *recipes):
        raise unknown("baseline", baseline, [ALONE, *recipes])
    joint = {name: _Model(trials.with_row_budget(varied, budget), budget) for name, varied in recipes.items()}
    singles = {name: _single_models(trials, name) for name in trials.tasks if name in trials.data["validation"]}

    queue = [*joint.items(), *((f"{name} alone", model) for name, models in singles.items() for model in models)]
    numbers = [trials.config.seed + offset for offset in range(seeds)]
    with locked_result(trials.folder / COMPARISON):
        for count, (seed, (label, model)) in enumerate(((seed, entry) for seed in numbers for entry in queue), 1):
            progress = f"{count}/{seeds * len(queue)} {label}, seed {seed}"
            model.trials.append(trials.run(progress, model.recipe.override(seed=seed)))
        return write_json(trials.folder / COMPARISON, _comparison(trials, recipes, joint, singles, numbers, baseline))


def _comparison(
    trials: Trials,
    recipes: Mapping[str, Recipe],
    joint: Mapping[str, _Model],
    singles: Mapping[str, Sequence[_Model]],
    seeds: Sequence[int],
    baseline: str,
) -> dict[str, Any]:
    """Of the finished trials. The winner's recipes are written."""
    serving = {variant: dict.fromkeys(singles, model) for variant, model in joint.items()}
    serving[ALONE] = {
        name: max(models, key=lambda model: _validation(trials, {name: model})) for name, models in singles.items()
    }
    ranks = {
        variant: _validation(trials, {name: models[name] for name in trials.primaries})
        for variant, models in serving.items()
    }
    winner = max(ranks, key=lambda variant: ranks[variant])
    content: dict[str, Any] = {
        "seeds": seeds,
        "confidence": CONFIDENCE,
        "training_rows": round(trials.rows_of(trials.tasks)),
        "baseline": baseline,
        "winner": winner,
        "recipes": _write_winner(trials, serving[winner]),
        "variants": {
            variant: _training_cost(serving[variant]) | {"validation_score": ranks[variant]}
            for variant in (ALONE, *joint)
        },
        "tasks": {name: _task_results(trials, name, serving, baseline) for name in singles},
        "notes": _notes(trials, list(singles), len(seeds)),
        "output_dir": str(trials.folder),
    }
    for variant, recipe in recipes.items():
        changed = {key: value for key, value in _settings(recipe).items() if _settings(trials.recipe).get(key) != value}
        content["variants"][variant]["settings"] = changed
    return content


def _settings(recipe: Recipe) -> dict[str, Any]:
    model = {"model_name_or_path": recipe.model_name_or_path, "peft_config": recipe.peft_config}
    return without_secrets(model | recipe.settings)


def _usual_variants(trials: Trials) -> dict[str, dict[str, Any]]:
    if len(trials.tasks) == 1:
        return {}
    methods = ("projection", "metabalance") if len(trials.primaries) < len(trials.tasks) else ("unit_norm",)
    variants = {"sum": PLAIN_SUM, "proportional": PLAIN_SUM | {"sampler": "proportional"}}
    return variants | {method: PLAIN_SUM | {"gradient_method": method} for method in methods}


def _joint_recipes(trials: Trials, variants: Mapping[str, Mapping[str, Any]]) -> dict[str, Recipe]:
    recipes = {AS_WRITTEN: trials.recipe}
    for name, changes in variants.items():
        if name in (ALONE, AS_WRITTEN, FINISH_ONLY):
            raise UserError(f"The name {name!r} is taken by a baseline. Give the variant another.")
        if not isinstance(changes, Mapping) or not all(isinstance(key, str) for key in changes):
            raise UserError(f"Variant {name!r} must map settings to values, as in {{gradient_method: mgda}}.")
        if fixed := [key for key in changes if key in _SAME_FOR_ALL]:
            raise UserError(f"Variant {name!r} sets {fixed[0]}, which all variants share. Set it in the recipe.")
        recipes[name] = trials.recipe.override(**changes)
        as_yaml(recipes[name])
    if trials.data["trusted"]:
        finish = trials.recipe.settings.get("trusted_finish")
        plain = trials.recipe.override(noise_method="none", trusted_finish=finish if isinstance(finish, dict) else True)
        tasks = [{key: value for key, value in task.items() if key != "noise_method"} for task in plain.tasks]
        recipes[FINISH_ONLY] = dataclasses.replace(plain, tasks=tasks)
    return recipes


def _single_models(trials: Trials, name: str) -> list[_Model]:
    """With the task's rows of the joint run and, for a primary, also with its part of the auxiliaries' rows."""
    lengths = [trials.rows[name]]
    if name in trials.primaries and len(trials.primaries) < len(trials.tasks):
        lengths.append(lengths[0] * trials.rows_of(trials.tasks) / trials.rows_of(trials.primaries))
    recipe = trials.recipe if len(trials.tasks) == 1 else with_tasks(trials.recipe, [name])
    return [_Model(trials.with_row_budget(recipe, rows), rows) for rows in lengths]


def _validation(trials: Trials, models: Mapping[str, _Model]) -> float:
    """The mean main score, higher being better. One that is undefined ranks last."""
    scores = [
        main_score(trials.tasks[name], trial.scores["validation"][name])
        for name, model in models.items()
        for trial in model.trials
    ]
    return float(np.nan_to_num(math.fsum(scores) / len(scores), nan=-np.inf, neginf=-np.inf))


def _distinct(models: Mapping[str, _Model]) -> dict[str, _Model]:
    """Each model once, under the name of a task that it serves."""
    return dict({id(model): (name, model) for name, model in models.items()}.values())


def _training_cost(serving: Mapping[str, _Model]) -> dict[str, Any]:
    """Of one seed."""
    models = _distinct(serving).values()
    return {
        "models": len(models),
        "training_rows": round(sum(model.rows for model in models)),
        "steps": sum(model.trials[0].steps for model in models),
        "seconds": sum(float(np.mean([trial.seconds for trial in model.trials])) for model in models),
    }


def _write_winner(trials: Trials, serving: Mapping[str, _Model]) -> list[str]:
    models = _distinct({name: serving[name] for name in trials.primaries})
    names = {name: "best" if len(models) == 1 else f"best-{name}" for name in models}
    return [str(write_recipe(model.recipe, trials.folder, names[name])) for name, model in models.items()]


def _task_results(
    trials: Trials, name: str, serving: Mapping[str, Mapping[str, _Model]], baseline: str
) -> dict[str, Any]:
    task, split = trials.tasks[name], "test" if name in trials.data["test"] else "validation"
    runs = {variant: serving[variant][name].trials for variant in (ALONE, *serving)}
    metric = next(iter(runs[baseline][0].scores[split][name]))
    higher_is_better = main_score(task, {metric: 2.0}) > main_score(task, {metric: 1.0})
    scores = {
        variant: np.array([run.scores[split][name][metric] for run in by_seed]) for variant, by_seed in runs.items()
    }
    resolution = 1 / len(trials.data[split][name]) if higher_is_better else 0.0  # errors have no steps, and any scale
    results: dict[str, dict[str, Any]] = {}
    for variant, by_seed in scores.items():
        results[variant] = {"by_seed": by_seed.tolist(), "score": estimate(by_seed, resolution)}
        if variant != baseline:
            difference = estimate(by_seed - scores[baseline], resolution)
            results[variant] |= {
                "difference": difference,
                "verdict": verdict(difference, higher_is_better=higher_is_better),
            }
    return {
        "role": task.role,
        "metric": metric,
        "higher_is_better": higher_is_better,
        "split": split,
        "results": results,
    }


def _notes(trials: Trials, names: Sequence[str], seeds: int) -> list[str]:
    notes = []
    if len(trials.primaries) < len(trials.tasks):
        notes.append("Each primary also ran alone with the auxiliaries' budget added; the better on validation counts.")
    if untested := [name for name in names if name not in trials.data["test"]]:
        notes.append(f"Scored on validation for lack of test data, which flatters the winner: {', '.join(untested)}.")
    if trials.data["trusted"]:
        notes.append("Stages on trusted rows come on top of the equal budget. The steps and times include them.")
    if noisy := [name for name in names if name in trials.data["trusted"] and not trials.tasks[name].clean_validation]:
        notes.append(f"The winner was chosen on validation labels that count as noisy: {', '.join(noisy)}.")
    if seeds < 3:
        notes.append("With fewer than three seeds hardly any difference is clear. More seeds reuse the finished runs.")
    return notes
