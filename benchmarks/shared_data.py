"""The real data sets, which are kept outside the repository."""

import os
from pathlib import Path

import pandas as pd
from datasets import Dataset


def folder() -> Path:
    """`HF_MTL_SHARED`, or else `shared` beside the checkout."""
    return Path(os.environ.get("HF_MTL_SHARED", Path(__file__).resolve().parents[2] / "shared"))


def load(name: str, split: str = "train") -> Dataset:
    path = folder() / "data" / name / f"{split}.jsonl.gz"
    if not path.is_file():
        raise SystemExit(f"{path} is missing. Set HF_MTL_SHARED to the folder that holds data/.")
    return Dataset.from_pandas(pd.read_json(path, lines=True, dtype=False, precise_float=True))
