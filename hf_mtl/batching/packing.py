"""Lay rows of several datasets end to end, without padding."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from .. import kernels
from .rows import Rows, positions, starts

# Told, before layers run, the row of the pack that each of their inputs belongs to.
SetRowIds = Callable[[np.ndarray], None]


def extended(values: np.ndarray, count: int, fill: int | None = None) -> np.ndarray:
    """With `count` more at the end, by default repeats of the last."""
    return np.concatenate([values, np.full(count, values[-1] if fill is None else fill)]) if count else values


@dataclass
class TaskInputs:
    """Rows of one dataset, and the tasks that read them."""

    rows: Rows
    tasks: tuple[str, ...]


class PackedBatch:
    """Parts as one run of tokens, each part's contiguous.

    The run ends with filler tokens that belong to no sequence, so that token counts repeat from step to step.
    """

    def __init__(self, parts: Sequence[TaskInputs]) -> None:
        self.parts = parts
        every = [part.rows for part in parts]
        tokens = np.array([len(rows.input_ids) for rows in every])
        self.first_tokens = starts(tokens)  # of each part
        self.first_rows = starts(np.array([len(rows) for rows in every]))
        filler = kernels.filler(int(tokens.sum()))

        self.lengths = lengths = np.concatenate([rows.lengths for rows in every])
        self.position_ids = extended(positions(lengths), filler, 0)
        self.input_ids = extended(np.concatenate([rows.input_ids for rows in every]), filler)
        self.token_type_ids = None
        if any(len(rows.token_type_ids) for rows in every):
            types = [rows.token_type_ids if len(rows.token_type_ids) else 0 * rows.input_ids for rows in every]
            self.token_type_ids = extended(np.concatenate(types), filler)
        sequence_counts = np.concatenate([rows.sequence_counts for rows in every])
        self.sequence_rows = np.repeat(np.arange(len(sequence_counts)), sequence_counts)
        self.token_rows = extended(np.repeat(self.sequence_rows, lengths), filler)

    def rows(self, part: int) -> range:
        """The part's rows, counted through the pack."""
        return range(self.first_rows[part], self.first_rows[part] + len(self.parts[part].rows))
