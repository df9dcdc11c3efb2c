"""Which of a layer's tokens give their weight gradient to which slot."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor


class Unsplittable(RuntimeError):
    """The model does something that the one-pass engine cannot attribute to rows."""


@dataclass
class SlotLoss:
    """Losses that come from consecutive rows of a forward pass and belong to one slot."""

    slot: int
    rows: range
    losses: Tensor  # [units], with every weight applied


class Segment(NamedTuple):
    """Consecutive tokens of one slot."""

    slot: int
    start: int
    stop: int


def segments_by_slot(losses: Iterable[SlotLoss], row_ids: Tensor) -> list[Segment]:
    """`row_ids` [tokens] is on the CPU, and rises. Tokens of rows without a loss are in no segment."""
    segments: list[Segment] = []
    for loss in losses:
        start, stop = row_ids.numpy().searchsorted((loss.rows.start, loss.rows.stop)).tolist()
        if segments and segments[-1].slot == loss.slot and start <= segments[-1].stop:
            segments[-1] = segments[-1]._replace(stop=stop)
        elif start < stop:
            segments.append(Segment(loss.slot, start, stop))
    return segments
