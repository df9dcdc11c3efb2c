"""Audit and masking on ParaCrawl pairs that people judged, with t5-small.

python -m benchmarks.translation_noise
"""

import argparse
import tempfile
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from datasets import Dataset, concatenate_datasets
from sklearn.metrics import roc_auc_score

from hf_mtl import MultiTaskConfig, Task
from hf_mtl.analysis import audit_texts
from hf_mtl.analysis.audit import audit

from . import shared_data
from .recipe_runs import kept, run_recipe

FAULTS = {
    "misaligned": ["misaligned"],
    "wrong language": ["wrong_language"],
    "either": ["misaligned", "wrong_language"],
}
SHORT = {"max_length": 64, "per_device_train_batch_size": 8, "learning_rate": 3e-4}
TRUSTED_ROWS, SCORED_ROWS = 64, 48


def pairs(split: str) -> Dataset:
    return shared_data.load("paracrawl_judged", split)


def valid(split: str, rows: int) -> Dataset:
    own = pairs(split)
    return own.select(np.flatnonzero(np.array(own["judgement"]) == "valid")[:rows]).select_columns(["source", "target"])


def audited(seed: int) -> dict[str, list[float]]:
    """The evidence on the validation rows, then the test rows. The audit never sees a judgement."""
    rows = concatenate_datasets([pairs("validation"), pairs("test")]).select_columns(["source", "target"])
    with tempfile.TemporaryDirectory() as scratch:
        found = audit(
            rows,
            "google-t5/t5-small",
            trusted=valid("train", TRUSTED_ROWS),
            task=Task("translation", kind="seq2seq", prefix="translate English to German: "),
            args=MultiTaskConfig(scratch, max_steps=10, seed=seed, disable_tqdm=True, **SHORT),
        )
    return {name: values.tolist() for name, values in found.evidence.items()}


def print_aurocs(evidence: dict[str, Any]) -> None:
    start = 0
    for split in ("validation", "test"):
        rows = pairs(split)
        own = {name: np.array(values[start : start + len(rows)]) for name, values in evidence.items()}
        start += len(rows)
        scores = {"audit": audit_texts.suspicion(own), **own, "bicleaner": -np.array(rows["bicleaner"])}
        judged = np.array(rows["judgement"])
        for fault, names in FAULTS.items():
            faulty = np.isin(judged, names)
            counted = faulty | ~np.isin(judged, FAULTS["either"])
            areas = (f"{name} {roc_auc_score(faulty[counted], s[counted]):.3f}" for name, s in scores.items())
            print(f"{split}, {fault} ({faulty.sum()} of {counted.sum()}): {', '.join(areas)}")


def translated(method: str, steps: int, seed: int, card: bool) -> dict[str, float]:
    files = {"train": pairs("train").select_columns(["source", "target"]), "test": valid("test", SCORED_ROWS)}
    settings: dict[str, Any] = {**SHORT, "max_steps": steps, "seed": seed, "noise_method": "none"}
    if method == "masking":
        files["trusted"] = valid("train", TRUSTED_ROWS)
        settings["noise_method"] = {"name": "masking", "batch_size": 8}
    return run_recipe("noisy_translation", files, card=card and method == "masking", **settings)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--results", type=Path, default=Path("runs/translation_noise"), help="finished parts stay here")
    parser.add_argument("--steps", type=int, default=10)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--card", action="store_true", help="also write model_cards/noisy_translation.md")
    args = parser.parse_args()
    print_aurocs(kept(args.results / f"audit-{args.seed}.json", partial(audited, args.seed)))
    for method in ("masking", "plain"):
        compute = partial(translated, method, args.steps, args.seed, args.card)
        scores = kept(args.results / f"{method}-{args.steps}-{args.seed}.json", compute)
        print(method, *(f"{name} {scores[f'test_translation_{name}']:.4f}" for name in ("chrf", "bleu", "perplexity")))


if __name__ == "__main__":
    main()
