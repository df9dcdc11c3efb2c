"""Decide which tasks should share a model."""

import dataclasses
import math
import re
from collections.abc import Iterable, Sequence
from itertools import combinations
from pathlib import Path
from typing import Any

import numpy as np

from ..data.writing import check_folder
from ..errors import UserError, unknown
from ..recipe import Recipe
from ..storage.atomic_write import write_json
from .networks import (
    Grouping,
    Network,
    choose_estimated,
    choose_from_pairs,
    choose_measured,
    group_means,
    read_networks,
    require_few,
)
from .recipes import PLAIN_SUM, with_tasks, write_recipe
from .results import GROUPING, locked_result
lazy from ..tasks import main_score
lazy from .affinity import Affinities
lazy from .pace import Pace, group_losses
lazy from .trials import Trial, Trials

_FROM_ONE_RUN = ("pace", "tag", "tag_first_order")
METHODS = ("full", "esa", "hoa", *_FROM_ONE_RUN)
MEASURES = ("loss", "score")
EARLY_SHARE = 0.2
_MOST_FOR_EVERY_SUBSET = 10


def group(
    recipe: Recipe | str | Path | None = None,
    *,
    budget: float,
    method: str | None = None,
    losses: str | Path | Sequence[Network] | None = None,
    measure: str = "loss",
    cheap_model: str | None = None,
    cheap_cost: float = 0.5,
    **settings: Any,
) -> dict[str, Any]:
    """Choose the models that serve a recipe's primary tasks best. Returns what it saves as `grouping.json`.

    Args:
        recipe: A recipe or its path. It may be left out if `losses` is given.
        budget: The models' total inference cost. The recipe's model costs 1.
        method: One of `METHODS`. By default `hoa`, or `full` with `losses`.
        losses: Measured networks, or a file of them. Nothing is then trained.
        measure: Add up the tasks' `loss`, or their main `score`, negated.
        cheap_model: A smaller model, which each task may have to itself at `cheap_cost`.
        settings: Override the recipe.
    """
    method = method or ("hoa" if losses is None else "full")
    if method not in METHODS:
        raise unknown("method", method, METHODS)
    if measure not in MEASURES:
        raise unknown("measure", measure, MEASURES)
    if not (0 < budget < math.inf and 0 < cheap_cost < math.inf):
        raise UserError("The budget and cheap_cost must be numbers above 0. One model of the recipe costs 1.")
    if method in _FROM_ONE_RUN and (losses is not None or cheap_model):
        raise UserError(f"{method} measures gradients, not losses. Use full, esa or hoa with losses or cheap_model.")
    if recipe is not None:
        recipe = (recipe if isinstance(recipe, Recipe) else Recipe.load(recipe)).override(**settings)
    if losses is not None:
        if cheap_model:
            raise UserError("A table of losses lists its own cheaper networks. Give them a `model` there.")
        if recipe is None and (extra := settings.keys() - {"output_dir"}):
            raise unknown("setting without a recipe:", min(extra), ["output_dir"])
        folder = Path((recipe.settings if recipe else settings).get("output_dir", ".")).resolve()
        networks = read_networks(losses) if isinstance(losses, str | Path) else losses
        return _from_table(networks, recipe, folder, method, budget, measure)
    if recipe is None:
        raise UserError("There is nothing to group. Give a recipe, or a table of losses.")
    return _Search(recipe, measure).run(method, budget, cheap_model, cheap_cost)


def _choose(
    networks: Sequence[Network], tasks: Sequence[str], served: Sequence[str], method: str, budget: float
) -> Grouping:
    if method == "hoa":
        return choose_from_pairs(networks, tasks, served, budget)
    return choose_measured(networks, served, budget, "early" if method == "esa" else "validation")


def _from_table(
    networks: Sequence[Network], recipe: Recipe | None, folder: Path, method: str, budget: float, measure: str
) -> dict[str, Any]:
    check_folder(folder)
    tasks = list(dict.fromkeys(name for network in networks for name in network.tasks))
    served = [name for name in tasks if any(name in {**(n.validation or {}), **(n.early or {})} for n in networks)]
    if not served:
        raise UserError("The table holds no validation losses. Give each network's loss on each of its tasks.")
    if recipe is not None:
        known = [task["name"] for task in recipe.tasks]
        if foreign := [name for name in tasks if name not in known]:
            raise unknown("task in the table of losses:", foreign[0], known)
        primaries = [t["name"] for t in recipe.tasks if t.get("role") != "auxiliary" and t.get("weight", 1)]
        served = primaries or served
    choice = _choose(networks, tasks, served, method, budget)
    recipes = {n.name: _recipe_of(recipe, n) for n in choice.networks} if recipe else {}
    with locked_result(folder / GROUPING):
        return _save(folder, choice, recipes, networks, {"method": method, "budget": budget, "measure": measure})


def _recipe_of(recipe: Recipe, network: Network) -> Recipe:
    subset = with_tasks(recipe, network.tasks)
    return subset.override(model_name_or_path=network.model) if network.model else subset


class _Search:
    """Trains the networks that a method asks for. Each gets as many rows as its tasks have in the recipe's own run."""

    def __init__(self, recipe: Recipe, measure: str) -> None:
        self._trials = Trials(recipe)
        self._tasks, self._served = list(self._trials.tasks), self._trials.primaries
        self._measure = measure
        self._finished: dict[tuple[str, float], Trial] = {}

    def run(self, method: str, budget: float, cheap_model: str | None, cheap_cost: float) -> dict[str, Any]:
        tasks, served = self._tasks, self._served
        require_few(tasks)
        if budget < (least := min(1, cheap_cost * len(served) if cheap_model else 1)):
            raise UserError(f"A budget of {budget:g} cannot serve every task. Raise it to {least:g} or more.")
        if len(tasks) < 2:
            raise UserError("Grouping needs two trained tasks or more. Add a task to the recipe.")
        with locked_result(self._trials.folder / GROUPING):
            return self._search(method, budget, cheap_model, cheap_cost)

    def _search(self, method: str, budget: float, cheap_model: str | None, cheap_cost: float) -> dict[str, Any]:
        tasks, served = self._tasks, self._served
        metadata: dict[str, Any] = {"method": method, "budget": budget, "measure": self._measure}
        networks: list[Network] = []
        if method in _FROM_ONE_RUN:
            choice = choose_estimated(tasks, served, self._estimates(method, metadata), [], budget)
        else:
            networks = self._candidates(method, cheap_model, cheap_cost)
            share = EARLY_SHARE if method == "esa" else 1.0
            for number, network in enumerate(networks, 1):
                self._train(network, f"{number}/{len(networks)}", share)
            choice = _choose(networks, tasks, served, method, budget)
        metadata["search"] = _training_cost(self._finished.values())

        winners = choice.networks
        recipes = {network.name: self._train(network, "chosen", 1.0) for network in winners}
        # Estimates chose the models. Now that they are trained, their own losses say which serves which task.
        choice.serving = choose_measured(winners, served, budget, "validation").serving
        metadata["search_and_winners"] = _training_cost(self._finished.values())
        measured = {network.name: network for network in (*networks, *winners)}
        return _save(self._trials.folder, choice, recipes, measured.values(), metadata)

    def _candidates(self, method: str, cheap_model: str | None, cheap_cost: float) -> list[Network]:
        tasks = self._tasks
        if method != "hoa" and len(tasks) > _MOST_FOR_EVERY_SUBSET:
            raise UserError(f"{method} would train {2 ** len(tasks) - 1:,} networks. Use hoa or pace.")
        # Cheap ones first, so that a model that cannot be loaded is found out before any training.
        networks = [Network(f"{n} (cheap)", [n], cheap_cost, model=cheap_model) for n in self._served if cheap_model]
        for size in range(1, (2 if method == "hoa" else len(tasks)) + 1):
            groups = (members for members in combinations(tasks, size) if not set(members).isdisjoint(self._served))
            networks += [Network("+".join(members), list(members)) for members in groups]
        return networks

    def _train(self, network: Network, label: str, share: float) -> Recipe:
        """Fill in the network's losses."""
        trials = self._trials
        recipe = trials.with_row_budget(_recipe_of(trials.recipe, network), share * trials.rows_of(network.tasks))
        trial = self._finished[network.name, share] = trials.run(f"{label} {network.name}", recipe)
        if share < 1:
            network.early = self._losses(trial, "validation")
        else:
            network.validation, network.test = self._losses(trial, "validation"), self._losses(trial, "test")
        return recipe

    def _losses(self, trial: Trial, split: str) -> dict[str, float]:
        losses = {
            name: scores["loss"] if self._measure == "loss" else -main_score(self._trials.tasks[name], scores)
            for name, scores in trial.scores[split].items()
        }
        return {name: loss for name, loss in losses.items() if name in self._served and math.isfinite(loss)}

    def _estimates(self, method: str, metadata: dict[str, Any]) -> np.ndarray:
        """Every group's, from one joint run. Affinities are noted in `metadata`."""
        trials, columns = self._trials, [self._tasks.index(name) for name in self._served]
        exact = {"bf16": False, "fp16": False} if method == "tag" else {}  # they would round a trial step away
        recipe = trials.with_row_budget(trials.recipe.override(**PLAIN_SUM, **exact), trials.rows_of(self._tasks))
        probe = Pace() if method == "pace" else Affinities(first_order=method == "tag_first_order")
        trial = self._finished["all tasks", 1.0] = trials.run("all tasks", recipe, probe)
        if method == "pace":
            return group_losses(np.array(trial.affinities), columns)
        metadata["affinities"] = {"tasks": self._tasks, "values": trial.affinities}
        return group_means(-np.array(trial.affinities), columns)


def _training_cost(trials: Iterable[Trial]) -> dict[str, float]:
    runs = list(trials)
    seconds, cpu_seconds = sum(run.seconds for run in runs), sum(run.cpu_seconds for run in runs)
    return {"runs": len(runs), "seconds": seconds, "cpu_seconds": cpu_seconds}


def _save(
    folder: Path, choice: Grouping, recipes: dict[str, Recipe], networks: Iterable[Network], metadata: dict[str, Any]
) -> dict[str, Any]:
    serving, models = choice.serving, []
    for network in choice.networks:
        stem = "-".join(["group", *re.findall(r"[\w.+-]+", network.name)])[:60]
        recipe = str(write_recipe(recipes[network.name], folder, stem)) if recipes else None
        serves = [name for name in serving if serving[name].name == network.name]
        models.append(dataclasses.asdict(network) | {"serves": serves, "recipe": recipe})
    totals = {}
    for split in ("validation", "test"):
        losses = [(getattr(network, split) or {}).get(name, math.nan) for name, network in serving.items()]
        totals[f"{split}_total"] = sum(losses)
    content = {
        **metadata,
        "cost": sum(network.cost for network in choice.networks),
        "serving": {name: network.name for name, network in serving.items()},
        "selection_total": choice.total,
        "gap": choice.gap,
        **totals,
        "models": models,
        "networks": list(networks),
        "output_dir": str(folder),
    }
    return write_json(folder / GROUPING, content)
