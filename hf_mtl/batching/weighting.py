"""Rows whose losses count more or less than others'."""

import hashlib
from collections.abc import Mapping
from dataclasses import replace

import numpy as np
import torch

from .rows import Rows, RowSource


class WeightedRows:
    """`source` with a weight for each of its rows, by task."""

    def __init__(self, source: RowSource, weights: Mapping[str, np.ndarray]) -> None:
        self._source, self._weights = source, weights

    def __len__(self) -> int:
        return len(self._source)

    def token_counts(self) -> np.ndarray:
        return self._source.token_counts()

    def fingerprint(self) -> str:
        digest = hashlib.sha256(self._source.fingerprint().encode())
        for weights in self._weights.values():
            digest.update(weights.tobytes())
        return digest.hexdigest()

    def take(self, index: np.ndarray) -> Rows:
        rows = self._source.take(index)
        return replace(
            rows, weights={name: torch.from_numpy(every[rows.index]) for name, every in self._weights.items()}
        )
