"""Sum over each slot's tokens in a few calls, however many slots there are. Their boundaries are data on the device."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from .. import kernels
from .segments import Segment, Unsplittable

# Multiplications up to which repeating a product for each slot is expected to cost less than a call for each would.
_MASKED_PRODUCT = {torch.bfloat16: 2**35, torch.float16: 2**35, torch.float32: 2**31}
_GROUPED_WIDTH = 8  # the kernel loads 16 bytes at a time


def slot_ends(segments: Sequence[Segment], slots: int) -> np.ndarray:
    """For segments whose slots rise. Tokens between them have no gradient, so they may count to any slot."""
    ends = np.zeros(slots, dtype=np.int32)
    for slot, _, stop in segments:
        ends[slot] = stop
    return np.maximum.accumulate(ends)


class SlotGroups:
    """Slot k has the tokens from `ends[k - 1]` to `ends[k]`.

    `segments` says the same on the host. A CUDA graph has none, as it must serve any boundaries.
    """

    def __init__(self, ends: Tensor, tokens: int, segments: Sequence[Segment] | None, *, grouped_mm: bool) -> None:
        self._ends, self._tokens, self._segments, self._grouped_mm = ends, tokens, segments, grouped_mm
        self._masks: dict[torch.dtype, Tensor] = {}

    @cached_property
    def _slots(self) -> Tensor:
        """[tokens]"""
        tokens = torch.arange(self._tokens, dtype=self._ends.dtype, device=self._ends.device)
        return torch.searchsorted(self._ends, tokens, right=True).clamp_(max=len(self._ends) - 1)

    @cached_property
    def _is_empty(self) -> Tensor:
        """[slots, 1, 1]"""
        return (functional.pad(self._ends[:-1], (1, 0)) == self._ends)[:, None, None]

    def _mask(self, dtype: torch.dtype) -> Tensor:
        """[tokens, slots]"""
        if dtype not in self._masks:
            slots = torch.arange(len(self._ends), device=self._ends.device)
            self._masks[dtype] = (self._slots[:, None] == slots).to(dtype)
        return self._masks[dtype]

    def add_sums(self, totals: Tensor, values: Tensor) -> None:
        """To `totals` [slots, width], add each slot's sum of `values` [tokens, width]."""
        totals.add_(self._mask(values.dtype).T @ values)

    def add_rows(self, totals: Tensor, ids: Tensor, rows: Tensor) -> None:
        """Add `rows[i]` to row `ids[i]` of its slot's table in `totals` [slots, ids, width]."""
        slots, count, width = totals.shape
        # The tables lie apart, so only a flat view holds them all.
        flat = totals.as_strided(((slots - 1) * totals.stride(0) + count * width,), (1,))
        places = (self._slots * totals.stride(0) + ids * width)[:, None] + torch.arange(width, device=ids.device)
        flat.index_add_(0, places.flatten(), rows.to(flat.dtype).flatten())

    def add_products(self, totals: Tensor, left: Tensor, right: Tensor) -> None:
        """To `totals` [slots, m, n], add each slot's `left.T @ right`, of [tokens, m] and [tokens, n]."""
        slots, m, n = totals.shape
        if slots == 1:
            totals.add_(left.T @ right)
        elif self._grouped_mm and left.dtype == torch.bfloat16 and m % _GROUPED_WIDTH == n % _GROUPED_WIDTH == 0:
            products = functional.grouped_mm(left.contiguous().T, right.contiguous(), offs=self._ends)
            # Some GPUs leave garbage for an empty group, which in a probe may happen to be zero.
            totals.add_(products.masked_fill_(self._is_empty, 0))
        elif self._tokens * totals.numel() <= _MASKED_PRODUCT.get(left.dtype, 0):
            if m > n:  # it is the narrower side that is copied for each slot
                totals, left, right = totals.mT, right, left
            masked = self._mask(left.dtype)[:, :, None] * left[:, None]
            totals.add_((masked.flatten(1).T @ right).view(totals.shape))
        elif self._segments is None:
            raise Unsplittable("its products are too large to gain without a grouped kernel")
        else:
            for slot, start, stop in self._segments:
                kernels.add_product(totals[slot], left[start:stop], right[start:stop], fresh=False)
