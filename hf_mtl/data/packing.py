"""Lay rows of several datasets end to end, without padding."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from ..kernels import TOKEN_BLOCK
from .rows import Rows, positions, starts

# Told, before layers run, the row of the pack that each of their inputs belongs to.
Mark = Callable[[np.ndarray], None]


@dataclass
class Part:
    """Rows of one dataset, and the tasks that read them."""

    rows: Rows
    tasks: tuple[str, ...]


class Pack:
    """Parts as one run of tokens, each part's contiguous.

    The run ends with filler tokens that belong to no sequence, so that token counts repeat from step to step.
    """

    def __init__(self, parts: Sequence[Part]) -> None:
        self.parts = parts
        every = [part.rows for part in parts]
        tokens = np.array([len(rows.input_ids) for rows in every])
        self.first_tokens = starts(tokens)  # of each part
        self.first_rows = starts(np.array([len(rows) for rows in every]))
        filler = -tokens.sum() % (TOKEN_BLOCK if tokens.sum() < 16 * TOKEN_BLOCK else 2 * TOKEN_BLOCK)
        if tokens.sum() < TOKEN_BLOCK // 2:
            filler = 0

        self.lengths = lengths = np.concatenate([rows.lengths for rows in every])
        self.position_ids = np.pad(positions(lengths), (0, filler))
        self.input_ids = np.pad(np.concatenate([rows.input_ids for rows in every]), (0, filler), mode="edge")
        self.token_type_ids = None
        if any(len(rows.token_type_ids) for rows in every):
            types = [rows.token_type_ids if len(rows.token_type_ids) else 0 * rows.input_ids for rows in every]
            self.token_type_ids = np.pad(np.concatenate(types), (0, filler))
        sequence_counts = np.concatenate([rows.sequence_counts for rows in every])
        self.sequence_rows = np.repeat(np.arange(len(sequence_counts)), sequence_counts)
        self.token_rows = np.pad(np.repeat(self.sequence_rows, lengths), (0, filler), mode="edge")

    def rows(self, part: int) -> range:
        """The part's rows, counted through the pack."""
        return range(self.first_rows[part], self.first_rows[part] + len(self.parts[part].rows))
