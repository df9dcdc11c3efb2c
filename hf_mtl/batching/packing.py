"""Lay rows of several datasets end to end, without padding."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from .. import kernels
from .rows import Rows, positions

# Told, before layers run, the row of the batch that each of their inputs belongs to.
SetRowIds = Callable[[Tensor], None]


def extended(values: np.ndarray, count: int, fill: int | None = None) -> np.ndarray:
    """With `count` more at the end, by default repeats of the last."""
    return np.concatenate([values, np.full(count, values[-1] if fill is None else fill)]) if count else values


@dataclass
class TaskInputs:
    """Rows of one dataset, and the tasks that read them."""

    rows: Rows
    tasks: tuple[str, ...]


def _offsets(counts: Sequence[int] | np.ndarray) -> Tensor:
    return torch.from_numpy(np.concatenate([[0], np.cumsum(counts)]))


class PackedBatch:
    """Parts as one run of tokens, each part's contiguous. The tensors are on the CPU.

    The run ends with filler tokens that belong to no sequence, so that token counts repeat from step to step.

    Attributes:
        input_ids, position_ids, token_type_ids: [tokens]
        row_ids: [tokens] each token's row, counted through the batch. Filler counts to the last.
        cu_seqlens: [sequences + 1] the token at which each sequence starts, and at which the last one ends.
        sequence_row_ids: [sequences] A row may have several, such as its choices.
        token_offsets, row_offsets: [parts + 1] likewise the boundaries of the parts, and so of their tasks.
    """

    def __init__(self, parts: Sequence[TaskInputs]) -> None:
        self.parts = parts
        every = [part.rows for part in parts]
        lengths = np.concatenate([rows.lengths for rows in every])
        filler = kernels.filler(int(lengths.sum()))

        self.input_ids = torch.from_numpy(extended(np.concatenate([rows.input_ids for rows in every]), filler))
        self.position_ids = torch.from_numpy(extended(positions(lengths), filler, 0))
        self.token_type_ids = None
        if any(len(rows.token_type_ids) for rows in every):
            types = [rows.token_type_ids if len(rows.token_type_ids) else 0 * rows.input_ids for rows in every]
            self.token_type_ids = torch.from_numpy(extended(np.concatenate(types), filler))

        sequence_counts = np.concatenate([rows.sequence_counts for rows in every])
        sequence_row_ids = np.repeat(np.arange(len(sequence_counts)), sequence_counts)
        self.sequence_row_ids = torch.from_numpy(sequence_row_ids)
        self.row_ids = torch.from_numpy(extended(np.repeat(sequence_row_ids, lengths), filler))
        self.cu_seqlens = _offsets(lengths)
        self.token_offsets = _offsets([len(rows.input_ids) for rows in every])
        self.row_offsets = _offsets([len(rows) for rows in every])

    @property
    def lengths(self) -> np.ndarray:
        """[sequences], for planning on the host."""
        return np.diff(self.cu_seqlens.numpy())

    def rows(self, part: int) -> range:
        """The part's rows, counted through the batch."""
        return range(*self.row_offsets.tolist()[part : part + 2])

    def tokens(self, part: int, within: np.ndarray) -> np.ndarray:
        """Where the part's tokens at the places `within` stand in the batch."""
        return within + self.token_offsets.numpy()[part]

    def row_ids_at(self, tokens: np.ndarray) -> Tensor:
        return torch.from_numpy(self.row_ids.numpy()[tokens])
