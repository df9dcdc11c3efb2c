"""Each recipe in recipes/, on made-up local files with a tiny model."""

import math
from pathlib import Path

import pytest

from hf_mtl import UserError
from hf_mtl.recipe import Recipe, run
from tests import layouts, toys

RECIPES = Path(__file__).parents[2] / "recipes"


def columns(**names):
    return lambda seed: [{new: row[old] for new, old in names.items()} for row in toys.sentences(24, seed)]


def laid_out(layout):
    return lambda seed: layouts.rows(layout, seed=seed)


SINGLE, PAIR = columns(sentence="text", label="mood"), columns(sentence1="text", sentence2="other", label="mood")
SCORED = columns(sentence1="text", sentence2="other", label="size")
CASES = {
    "intent_and_slots": ("bert", {".": columns(tokens="tokens", tags="tags", label="mood")}),
    "glue_mix": ("bert", {"sst2": SINGLE, "cola": SINGLE, "mrpc": PAIR, "rte": PAIR, "stsb": SCORED}),
    "small_primary": ("bert", dict.fromkeys(("rte", "nli", "mrpc"), PAIR)),
    "noisy_labels": ("bert", {".": SINGLE}),
    "noisy_translation": ("t5", {".": laid_out("pairs")}),
    "lora_instructions": ("llama", {"chat": laid_out("chat"), "instructions": laid_out("instructions")}),
    "chat_mix": ("llama", {".": laid_out("instructions"), "tools": laid_out("chat")}),
}


@pytest.mark.parametrize("name", CASES)
def test_a_recipe_runs_on_local_files(tmp_path, name):
    family, folders = CASES[name]
    for folder, rows in folders.items():
        for seed, split in enumerate(("train", "test", "trusted")[: 2 + name.startswith("noisy")]):
            layouts.write(tmp_path / "data" / folder / f"{split}.jsonl", rows(seed))
    recipe = Recipe.load(RECIPES / f"{name}.yaml", tmp_path / "data")
    model = str(layouts.checkpoint(tmp_path, family))
    short = {"max_steps": 2, "max_length": 24, "use_cpu": True, "save_strategy": "no"}
    trainer, metrics = run(recipe.override(model_name_or_path=model, output_dir=str(tmp_path / "run"), **short))
    assert len(trainer.tasks) == len(recipe.tasks)
    assert all(math.isfinite(metrics[f"test_{task.name}_loss"]) for task in trainer.tasks)
    assert "hf-mtl train" in (RECIPES / f"{name}.yaml").read_text().partition("model_name_or_path:")[0]


def test_a_data_folder_must_name_one_file_for_each_split(tmp_path):
    with pytest.raises(UserError, match=r"no training file for task 'sst2'"):
        Recipe.load(RECIPES / "glue_mix.yaml", tmp_path)
    for name in ("train.csv", "train.jsonl"):
        (tmp_path / name).touch()
    with pytest.raises(UserError, match=r"several train files: train\.csv, train\.jsonl"):
        Recipe.load(RECIPES / "glue_mix.yaml", tmp_path)
