"""Run a recipe on given rows, and keep finished results so that an interrupted benchmark goes on."""

import json
import shutil
import tempfile
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from datasets import Dataset

from hf_mtl.recipe import Recipe, run

ROOT = Path(__file__).resolve().parents[1]


def kept(path: Path, compute: Callable[[], Any]) -> Any:
    if not path.exists():
        result = json.dumps(compute())
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(result)
    return json.loads(path.read_text())


def run_recipe(name: str, files: Mapping[str, Dataset], *, card: bool = False, **settings: Any) -> dict[str, float]:
    """`files` is keyed by a path in the data folder, without its ending. `card` replaces the recipe's model card."""
    with tempfile.TemporaryDirectory() as scratch:
        data, output = Path(scratch, "data"), Path(scratch, name)
        for path, rows in files.items():
            (data / path).parent.mkdir(parents=True, exist_ok=True)
            rows.to_json(data / f"{path}.jsonl")
        recipe = Recipe.load(ROOT / "recipes" / f"{name}.yaml", data if files else None)
        _, metrics = run(recipe.override(output_dir=str(output), save_strategy="no", disable_tqdm=True, **settings))
        if card:
            shutil.copy(output / "README.md", ROOT / "model_cards" / f"{name}.md")
    return metrics
