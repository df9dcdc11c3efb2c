"""Tokenised rows, as every source of them hands them on."""

from dataclasses import dataclass, field
from typing import Protocol

import numpy as np
import torch
from torch import Tensor


def starts(counts: np.ndarray) -> np.ndarray:
    """Where each of several consecutive runs of these lengths begins."""
    return np.cumsum(counts) - counts


def positions(counts: np.ndarray) -> np.ndarray:
    """0, 1, … within each of several consecutive runs of these lengths."""
    return np.arange(counts.sum()) - np.repeat(starts(counts), counts)


@dataclass
class Rows:
    """Some rows of one dataset, without padding. A tagged sentence that is too long becomes several sequences."""

    index: np.ndarray  # [rows] where each row stands in its dataset
    input_ids: np.ndarray  # [tokens]
    token_type_ids: np.ndarray  # [tokens], or empty if the model takes none
    lengths: np.ndarray  # [sequences] tokens in each sequence
    sequence_counts: np.ndarray  # [rows]
    words: np.ndarray  # [words] each word's first token, counted from its row's first token
    word_counts: np.ndarray  # [rows]
    targets: dict[str, Tensor]  # by task, [units, …]
    weights: dict[str, Tensor] = field(default_factory=dict)  # by task, [rows]; without any, each weighs 1

    def __len__(self) -> int:
        return len(self.index)

    @property
    def first_sequences(self) -> np.ndarray:
        return starts(self.sequence_counts)

    @property
    def first_tokens(self) -> np.ndarray:
        return starts(self.lengths)[self.first_sequences]

    @property
    def word_tokens(self) -> np.ndarray:
        """Each word's place in `input_ids`."""
        return self.words + np.repeat(self.first_tokens, self.word_counts)

    def only(self, sequences: np.ndarray) -> Rows:
        """The same rows with only the flagged sequences, and without words or targets."""
        tokens = np.repeat(sequences, self.lengths)
        counts = np.add.reduceat(sequences.astype(np.int64), self.first_sequences)
        types = self.token_type_ids[tokens] if len(self.token_type_ids) else self.token_type_ids
        return Rows(
            self.index, self.input_ids[tokens], types, self.lengths[sequences], counts, self.words[:0], 0 * counts, {}
        )

    def unit_counts(self, per_word: bool) -> np.ndarray:
        """How many losses or predictions each row has."""
        return self.word_counts if per_word else np.ones(len(self), dtype=np.int64)

    def unit_scales(self, task: str, per_word: bool) -> Tensor | None:
        """The weight of each unit's row, if the task's rows have weights."""
        weights = self.weights.get(task)
        return None if weights is None else weights.repeat_interleave(torch.from_numpy(self.unit_counts(per_word)))


class RowSource(Protocol):
    """A dataset that can be read by row number."""

    def __len__(self) -> int: ...

    def take(self, index: np.ndarray) -> Rows: ...

    def token_counts(self) -> np.ndarray:
        """About how long each row is."""
        ...

    def fingerprint(self) -> str:
        """Changes with any input or label."""
        ...
