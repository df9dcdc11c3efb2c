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
from .device import ON_CPU
from .recipe_runs import kept, run_recipe

FAULTS = {
    "misaligned": ["misaligned"],
    "wrong language": ["wrong_language"],
    "either": ["misaligned", "wrong_language"],
}
SHORT = {"max_length": 64, "per_device_train_batch_size": 8, "learning_rate": 3e-4}
PRECISION = {"bf16": True, "use_cpu": ON_CPU}
TRUSTED_ROWS, SCORED_ROWS = 64, 128
METHODS: dict[str, dict[str, Any]] = {
    "plain": {},
    "masking": {"noise_method": {"name": "masking", "batch_size": 8, "start": 0.2}},
    "late masking": {"noise_method": {"name": "masking", "batch_size": 8, "start": 0.8}},
    "finish": {"noise_method": "none", "trusted_finish": {"epochs": 2, "batch_size": 8}},
    "valid pairs only": {},  # the ceiling
}


def pairs(split: str) -> Dataset:
    return shared_data.load("paracrawl_judged", split)


def valid(split: str, rows: int) -> Dataset:
    own = pairs(split)
    return own.select(np.flatnonzero(np.array(own["judgement"]) == "valid")[:rows]).select_columns(["source", "target"])


def audited(steps: int, seed: int) -> dict[str, list[float]]:
    """The evidence on the validation rows, then the test rows. The audit never sees a judgement."""
    rows = concatenate_datasets([pairs("validation"), pairs("test")]).select_columns(["source", "target"])
    with tempfile.TemporaryDirectory() as scratch:
        found = audit(
            rows,
            "google-t5/t5-small",
            trusted=valid("train", TRUSTED_ROWS),
            task=Task("translation", kind="seq2seq", prefix="translate English to German: "),
            args=MultiTaskConfig(scratch, max_steps=steps, seed=seed, disable_tqdm=True, **SHORT, **PRECISION),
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
    files = {split: valid(split, SCORED_ROWS) for split in ("validation", "test")}
    files["train"] = pairs("train").select_columns(["source", "target"])
    if method == "valid pairs only":
        files["train"] = valid("train", len(files["train"]))
    elif METHODS[method]:
        files["trusted"] = valid("train", TRUSTED_ROWS)
    settings = SHORT | PRECISION | {"max_steps": steps, "seed": seed, "noise_method": "none"} | METHODS[method]
    return run_recipe("noisy_translation", files, card=card and method == "late masking", **settings)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--results", type=Path, default=Path("runs/translation_noise"), help="finished parts stay here")
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--card", action="store_true", help="also write model_cards/noisy_translation.md")
    args = parser.parse_args()
    print_aurocs(kept(args.results / f"audit-{args.steps}-{args.seed}.json", partial(audited, args.steps, args.seed)))
    for method in METHODS:
        compute = partial(translated, method, args.steps, args.seed, args.card)
        scores = kept(args.results / f"{method}-{args.steps}-{args.seed}.json", compute)
        for split in ("eval", "test"):
            figures = (f"{name} {scores[f'{split}_translation_{name}']:.4f}" for name in ("chrf", "bleu", "perplexity"))
            print(f"{method}, {split}:", *figures, flush=True)


if __name__ == "__main__":
    main()
