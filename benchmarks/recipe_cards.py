"""Write model_cards/ from short runs of the recipes on real data.

python -m benchmarks.recipe_cards [RECIPE ...]

The card of noisy_translation comes from `python -m benchmarks.translation_noise --card`, and that of chat_mix from
`python -m benchmarks.chat_mix --card`.
"""

import argparse
from collections.abc import Callable
from typing import Any

from datasets import Dataset

from . import shared_data
from .recipe_runs import run_recipe

Run = tuple[dict[str, Dataset], dict[str, Any]]  # files and settings

_TINY = {"model_name_or_path": "google/bert_uncased_L-2_H-128_A-2", "per_device_train_batch_size": 16, "max_length": 64}
_SCORED_ROWS = 250


def _splits(name: str, folder: str = ".") -> dict[str, Dataset]:
    train, validation = (shared_data.load(name, split) for split in ("train", "validation"))
    return {f"{folder}/train": train, f"{folder}/validation": validation.shuffle(0).take(_SCORED_ROWS)}


def _mix(folders: dict[str, str]) -> dict[str, Dataset]:
    return {path: rows for folder, name in folders.items() for path, rows in _splits(name, folder).items()}


def intent_and_slots() -> Run:
    return _splits("snips"), {**_TINY, "max_steps": 200, "learning_rate": 3e-3}


def glue_mix() -> Run:
    files = _mix({name: name for name in ("sst2", "cola", "mrpc", "rte", "stsb")})
    return files, {**_TINY, "max_steps": 200, "learning_rate": 5e-4}


def small_primary() -> Run:
    return _mix({"rte": "rte", "nli": "sick", "mrpc": "mrpc"}), {**_TINY, "max_steps": 100, "learning_rate": 5e-4}


def noisy_labels() -> Run:
    crowd, test = shared_data.load("agnews_crowd").take(1000), shared_data.load("agnews_crowd", "test")
    checked = crowd.take(100).remove_columns("label").rename_column("gold", "label")
    files = {"train": crowd, "trusted": checked, "test": test.take(_SCORED_ROWS)}
    columns = {split: rows.select_columns(["text", "label"]) for split, rows in files.items()}
    return columns, {**_TINY, "max_steps": 40, "learning_rate": 1e-3}


def lora_instructions() -> Run:
    def chat(row: dict[str, Any]) -> dict[str, Any]:
        turns = [("user", f"In German: {row['source']}"), ("assistant", row["target"])]
        return {"messages": [{"role": role, "content": text} for role, text in turns]}

    def instruction(row: dict[str, Any]) -> dict[str, Any]:
        return {
            "instruction": f"{row['text']} Name a likely {row['question']}.",
            "response": row["choices"][row["label"]],
        }

    files = {}
    for folder, name, form in (("chat", "multi30k", chat), ("instructions", "copa", instruction)):
        for split, rows in (("train", 64), ("validation", 4)):
            files[f"{folder}/{split}"] = Dataset.from_list(list(map(form, shared_data.load(name, split).take(rows))))
    return files, {"max_steps": 4, "per_device_train_batch_size": 1, "max_length": 96, "learning_rate": 1e-3}


RUNS: dict[str, Callable[[], Run]] = {
    run.__name__: run for run in (intent_and_slots, glue_mix, small_primary, noisy_labels, lora_instructions)
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("recipes", nargs="*", metavar="RECIPE", help=", ".join(RUNS))
    for name in parser.parse_args().recipes or RUNS:
        files, settings = RUNS[name]()
        run_recipe(name, files, card=True, **settings)


if __name__ == "__main__":
    main()
