"""Grouping from a single run against exhaustive search: six real tasks, a budget of two models, BERT-tiny.

    python -m benchmarks.grouping

Finished runs are reused, so the command can be interrupted and repeated.
"""

import argparse
import json
import logging
from itertools import combinations
from pathlib import Path

import numpy as np
import torch

from hf_mtl.analysis.group import group
from hf_mtl.cli.console import library_messages
from hf_mtl.recipe import Recipe

from . import shared_data
from .device import ON_CPU

MODEL = "google/bert_uncased_L-2_H-128_A-2"
TASKS = {  # the data set, and its columns
    "sst2": ("sst2", ["text", "label"]),
    "trec": ("trec", ["text", "label"]),
    "intent": ("snips", ["text", "label"]),
    "cola": ("cola", ["text", "label"]),
    "sick": ("sick", ["text", "text_pair", "label"]),
    "mrpc": ("mrpc", ["text", "text_pair", "label"]),
}
ROWS = {"train": 800, "validation": 300, "test": 300}
SETTINGS = {
    **{"sampler": "all", "loss_scaling": "none", "gradient_method": "sum", "use_cpu": ON_CPU, "max_length": 48},
    **{"max_steps": 100, "warmup_steps": 10, "per_device_train_batch_size": 8, "learning_rate": 5e-4},
}
METHODS = ("pace", "tag_first_order", "tag", "hoa")


def write_data(folder: Path, count: int = len(TASKS)) -> Recipe:
    tasks = dict(list(TASKS.items())[:count])
    sources = {split: {} for split in (*ROWS, "trusted")}
    for name, (source, columns) in tasks.items():
        for split, rows in ROWS.items():
            path = sources[split][name] = folder / "data" / f"{name}-{split}.jsonl"
            if not path.exists():
                shared_data.load(source, split).select_columns(columns).shuffle(0).select(range(rows)).to_json(path)
    return Recipe(MODEL, [{"name": name} for name in tasks], sources, SETTINGS | {"output_dir": str(folder)})


def average_grouping(networks: list[dict]) -> dict[str, float]:
    """The mean totals over all pairs of networks that cover the tasks, each task going to the better on validation."""
    totals = []
    for pair in combinations(networks, 2):
        if all(any(name in network["tasks"] for network in pair) for name in TASKS):
            serving = {name: min(pair, key=lambda n: n["validation"].get(name, np.inf)) for name in TASKS}
            totals.append([sum(n[split][name] for name, n in serving.items()) for split in ("validation", "test")])
    return dict(zip(("validation_total", "test_total"), np.mean(totals, axis=0).tolist(), strict=True))


def measure(recipe: Recipe, seed: int) -> dict[str, dict]:
    found = {method: group(recipe, budget=2, method=method, seed=seed) for method in ("full", *METHODS)}
    rows = {"average": average_grouping(found["full"]["networks"])}
    for method, result in found.items():
        rows[method] = {
            "models": [model["name"] for model in result["models"]],
            **{key: result[key] for key in ("validation_total", "test_total")},
            **{key: result[key]["cpu_seconds"] for key in ("search", "search_and_winners")},
        }
    return rows


def table(seeds: list[dict[str, dict]]) -> str:
    def mean(method: str, key: str) -> float:
        return float(np.mean([rows[method][key] for rows in seeds]))

    def share(rows: list[dict[str, dict]], method: str, key: str) -> str:
        gains = [sum(own["average"][key] - own[name][key] for own in rows) for name in (method, "full")]
        return f"{gains[0] / gains[1]:.0%}"

    lines = [
        "| method | test total | share of the gain on test (by seed) | on validation | CPU time | with the winners |",
        "|---|---|---|---|---|---|",
        f"| average grouping | {mean('average', 'test_total'):.3f} | | | | |",
    ]
    for method in ("full", *METHODS):
        by_seed = ", ".join(share([rows], method, "test_total") for rows in seeds)
        times = (f"{mean(method, key) / mean('full', key):.3f}" for key in ("search", "search_and_winners"))
        lines.append(
            f"| {method} | {mean(method, 'test_total'):.3f} | {share(seeds, method, 'test_total')} ({by_seed}) "
            f"| {share(seeds, method, 'validation_total')} | {' | '.join(times)} |"
        )
    return "\n".join([*lines, f"\nSeeds: {len(seeds)}. Exhaustive search: {mean('full', 'search'):.0f} CPU seconds."])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output_dir", type=Path, default=Path("runs/grouping"))
    parser.add_argument("--seeds", type=int, default=3)
    args = parser.parse_args()
    torch.set_num_threads(1)
    recipe, seeds = write_data(args.output_dir), []
    for seed in range(args.seeds):
        with library_messages(logging.ERROR):
            seeds.append(measure(recipe, seed))
        (args.output_dir / "results.json").write_text(json.dumps(seeds, indent=2))
        print(table(seeds), flush=True)


if __name__ == "__main__":
    main()
