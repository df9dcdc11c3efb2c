"""Derive recipes from a user's, and write them out."""

import dataclasses
import io
import itertools
import os
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML
from ruamel.yaml.representer import RepresenterError

from ..errors import UserError
from ..recipe import Recipe
from ..redaction import without_secrets
from ..storage.atomic_write import write_atomically

PLAIN_SUM = {"sampler": "all", "loss_scaling": "none", "gradient_method": "sum"}


def with_tasks(recipe: Recipe, names: Collection[str]) -> Recipe:
    """The recipe for some of its tasks, without the settings that need the others."""
    tasks = [task for task in recipe.tasks if task["name"] in names]
    if len(tasks) == len(recipe.tasks):
        return recipe
    sources = {split: {n: by_task[n] for n in by_task if n in names} for split, by_task in recipe.sources.items()}
    dropped = []
    if not sources["trusted"]:
        dropped += ["trusted_finish", "trusted_holdout"]
        if not sources.get("unlabeled") and not any(task.get("votes") or task.get("annotator") for task in tasks):
            dropped.append("noise_method")
    if str(recipe.settings.get("metric_for_best_model")).removeprefix("eval_") not in ("loss", "score"):
        dropped += ["metric_for_best_model", "greater_is_better"]
    if _has_auxiliary(recipe.tasks) and not _has_auxiliary(tasks):
        dropped += ["sampler", "gradient_method"]
    settings = {key: value for key, value in recipe.settings.items() if key not in dropped}
    if isinstance(sampler := settings.get("sampler"), Mapping) and "shares" in sampler:
        settings["sampler"] = {**sampler, "shares": {n: s for n, s in sampler["shares"].items() if n in names}}
    if len(tasks) == 1:
        settings |= PLAIN_SUM
        tasks = [{key: value for key, value in tasks[0].items() if key not in ("role", "weight")}]
    elif isinstance(method := settings.get("gradient_method"), Mapping):
        kept = [task["name"] in names for task in recipe.tasks if task.get("weight", 1)]
        settings["gradient_method"] = {key: _for_kept_tasks(option, kept) for key, option in method.items()}
    return dataclasses.replace(recipe, tasks=tasks, sources=sources, settings=settings)


def _for_kept_tasks(option: Any, kept: list[bool]) -> Any:
    """A list, such as TorchJD's `pref_vector`, has one number for each trained task."""
    if not isinstance(option, list) or len(option) != len(kept):
        return option
    if not all(option):
        raise UserError(f"With the zeros in {option}, a group of those tasks would learn nothing. Make them positive.")
    return list(itertools.compress(option, kept))


def _has_auxiliary(tasks: list[dict[str, Any]]) -> bool:
    return any(task.get("role") == "auxiliary" for task in tasks)


def as_yaml(recipe: Recipe) -> str:
    """With absolute paths, so that the file runs from any folder, and without tokens."""
    tasks = [
        task
        | {
            split: _absolute(by_task[task["name"]])
            for split, by_task in recipe.sources.items()
            if task["name"] in by_task
        }
        for task in recipe.tasks
    ]
    model = recipe.model_name_or_path
    content = {"model_name_or_path": _absolute(model) if os.path.isdir(model) else model, "tasks": tasks}
    content |= {
        key: value for key in ("validation_share", "peft_config") if (value := getattr(recipe, key)) is not None
    }
    yaml, text = YAML(typ="safe", pure=True), io.StringIO()
    yaml.default_flow_style, yaml.width = False, 4096
    yaml.representer.sort_base_mapping_type_on_output = False
    try:
        yaml.dump(without_secrets(content | recipe.settings), text)
    except RepresenterError as error:
        raise UserError(f"The recipe cannot be written as YAML: {error}. Give names or mappings instead.") from None
    return text.getvalue()


def _absolute(source: Any) -> Any:
    if isinstance(source, list):
        return list(map(_absolute, source))
    return dict(source) if isinstance(source, Mapping) else os.path.abspath(os.path.expanduser(source))


def write_recipe(recipe: Recipe, folder: Path, name: str) -> Path:
    """Write `name`.yaml, which trains into the folder `name`. Any other file of that name stays: ours is numbered."""
    for number in itertools.count(1):
        stem = name if number == 1 else f"{name}.{number}"
        path = folder / f"{stem}.yaml"
        text = as_yaml(recipe.override(output_dir=str(folder / stem))).encode()
        if not path.exists():
            write_atomically(path, text)
        if path.is_file() and path.read_bytes() == text:
            break
    return path
