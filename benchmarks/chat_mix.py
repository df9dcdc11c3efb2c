"""Each category's held-out loss on recipes/chat_mix.yaml, under proportional mixing, exp3, unit_norm and masking.

    python -m benchmarks.chat_mix [--steps 300] [--batch_size 4] [--scored_rows 25] [--words N] [--card]

The data is Dolly by category, and Glaive's chats with tool calls. Every run trains on the same number of rows.
Results are kept in HF_MTL_RESULTS (by default runs/quality), so the command can be stopped and continued.
"""

import argparse
import json
import time
from functools import partial
from statistics import fmean
from typing import Any

import numpy as np
from datasets import Dataset

from . import shared_data
from .quality.results import FOLDER
from .recipe_runs import kept, run_recipe

Row = dict[str, Any]

_TRUSTED_ROWS = 8  # of each task
_SWAPPED, _MASKING = "swapped, proportional", "swapped, masking"
RUNS: dict[str, dict[str, Any]] = {
    "untrained": {"max_steps": 1, "learning_rate": 0.0},
    "proportional": {},
    "exp3": {"sampler": {"name": "exp3", "draws": 2}},
    "unit_norm": {"gradient_method": "unit_norm"},
    _SWAPPED: {},
    _MASKING: {"trusted_finish": "none"},
}


def as_text(chat: Row) -> Row:
    """With its tools in the system message and its calls in the replies, where SmolLM2 has them."""
    messages = [{"role": message["role"], "content": message["content"] or ""} for message in chat["messages"]]
    if chat["tools"]:
        messages[0]["content"] += f"\n<tools>{json.dumps(chat['tools'])}</tools>"
    for message, given in zip(messages, chat["messages"], strict=True):
        if calls := given.get("tool_calls"):
            message["content"] += f"<tool_call>{json.dumps([call['function'] for call in calls])}</tool_call>"
    return {"messages": messages}


def shortened(row: Row, words: int | None) -> Row:
    """Each text's first words, and a chat up to its first reply."""
    if words is None:
        return row
    if "messages" in row:
        return {"messages": [shortened(message, words) for message in row["messages"][:3]]}
    return {name: " ".join(text.split(" ")[:words]) for name, text in row.items()}


def by_task(split: str, words: int | None) -> dict[str, list[Row]]:
    tasks: dict[str, list[Row]] = {}
    for row in shared_data.load("dolly", split):
        tasks.setdefault(row.pop("category"), []).append(shortened(row, words))
    chats = shared_data.records("glaive_tools", split)
    return dict(sorted(tasks.items())) | {"tools": [shortened(as_text(chat), words) for chat in chats]}


def swapped(rows: list[Row], seed: int) -> list[Row]:
    """A third of the rows each get the last reply of another of them."""
    chosen, rows = np.random.default_rng(seed).permutation(len(rows))[: len(rows) // 3], list(rows)
    for row, other in zip(chosen, [rows[number] for number in np.roll(chosen, 1)], strict=True):
        if "messages" in other:
            rows[row] = {"messages": [*rows[row]["messages"][:-1], other["messages"][-1]]}
        else:
            rows[row] = rows[row] | {"response": other["response"]}
    return rows


def losses(name: str, options: argparse.Namespace) -> dict[str, float]:
    train, validation, test = (by_task(split, options.words) for split in ("train", "validation", "test"))
    settings = {"max_steps": options.steps, "per_device_train_batch_size": options.batch_size, "seed": options.seed}
    settings |= {"learning_rate": options.learning_rate, "validation_share": 0} | RUNS[name]
    if options.words:
        settings["max_length"] = 64 + 6 * options.words
    files = {f"{task}/test": rows[: options.scored_rows] for task, rows in test.items()}
    for task, rows in train.items():
        files[f"{task}/train"] = swapped(rows, options.seed) if name in (_SWAPPED, _MASKING) else rows
    if name == _MASKING:
        files |= {f"{task}/trusted": rows[:_TRUSTED_ROWS] for task, rows in validation.items()}
        settings["noise_method"] = {"name": "masking", "batch_size": options.batch_size}
    start, datasets = time.process_time(), {path: Dataset.from_list(rows) for path, rows in files.items()}
    metrics = run_recipe("chat_mix", datasets, card=options.card and name == "proportional", **settings)
    found = {task: metrics[f"test_{task}_loss"] for task in train}
    return found | {"mean": fmean(found.values()), "CPU seconds": time.process_time() - start}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("--batch_size", type=int, default=4, help="rows in each of a step's two draws")
    parser.add_argument("--learning_rate", type=float, default=3e-4)
    parser.add_argument("--scored_rows", type=int, default=25, help="test rows of each task, at most")
    parser.add_argument("--words", type=int, help="cut each text to this many words, and chats to one reply")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--card", action="store_true", help="write the proportional run's card to model_cards/")
    options = parser.parse_args()
    scale = "-".join(str(value) for name, value in vars(options).items() if name != "card")
    folder = FOLDER / "chat_mix" / scale
    results = {name: kept(folder / f"{name}.json", partial(losses, name, options)) for name in RUNS}
    print(f"| held-out loss | {' | '.join(results)} |\n|---|{'--:|' * len(results)}")
    for line in results["proportional"]:
        digits = 0 if line == "CPU seconds" else 3
        print(f"| {line} | {' | '.join(f'{found[line]:.{digits}f}' for found in results.values())} |")


if __name__ == "__main__":
    main()
