"""The real data sets, which are kept outside the repository."""

import gzip
import json
import os
from pathlib import Path
from typing import Any

import pandas as pd
from datasets import Dataset


def folder() -> Path:
    """`HF_MTL_SHARED`, or else `shared` beside the checkout."""
    return Path(os.environ.get("HF_MTL_SHARED", Path(__file__).resolve().parents[2] / "shared"))


def _path(name: str, split: str) -> Path:
    path = folder() / "data" / name / f"{split}.jsonl.gz"
    if not path.is_file():
        raise SystemExit(f"{path} is missing. Set HF_MTL_SHARED to the folder that holds data/.")
    return path


def load(name: str, split: str = "train") -> Dataset:
    return Dataset.from_pandas(pd.read_json(_path(name, split), lines=True, dtype=False, precise_float=True))


def records(name: str, split: str = "train") -> list[dict[str, Any]]:
    """For rows whose objects differ in their keys."""
    with gzip.open(_path(name, split)) as lines:
        return list(map(json.loads, lines))
