"""Attention over a packed run of tokens, confined to each sequence."""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers import AttentionInterface

from .. import kernels
from ..data.rows import starts

PACKED_ATTENTION = "hf_mtl_packed"


class Buckets:
    """Sequences grouped by similar length, each group padded to its longest."""

    def __init__(self, lengths: np.ndarray, device: torch.device) -> None:
        self.device = device
        self.tokens: list[np.ndarray] = []  # [sequences, length] in each bucket; padding repeats the first token
        self.real: list[np.ndarray] = []
        order = np.argsort(-lengths, kind="stable")
        firsts = starts(lengths)
        while len(order):
            longest = lengths[order[0]]
            # Another bucket costs about as much as a few hundred scores a sequence.
            near = (lengths[order] >= 0.75 * longest) | (longest**2 - lengths[order] ** 2 < 400)
            members, order = order[near], order[~near]
            real = np.arange(longest) < lengths[members, None]
            self.tokens.append(firsts[members, None] + np.arange(longest) * real)
            self.real.append(real)
        self._routes: dict[int, tuple[Tensor, Tensor, Tensor]] = {}
        self._masks: dict[tuple[Any, ...], list[Tensor]] = {}

    def routes(self, heads: int) -> tuple[Tensor, Tensor, Tensor]:
        """Between [token, head] and [bucket, sequence, head, position]: the way there, the way back, the padding."""
        if heads not in self._routes:
            there = np.concatenate([(t[:, None] * heads + np.arange(heads)[:, None]).ravel() for t in self.tokens])
            real = np.concatenate([np.repeat(real, heads, axis=0).ravel() for real in self.real])
            back = np.empty(real.sum(), dtype=np.int64)
            back[there[real]] = np.flatnonzero(real)
            self._routes[heads] = self._tensor(there), self._tensor(back), self._tensor(np.flatnonzero(~real))
        return self._routes[heads]

    def masks(self, causal: bool, window: int | None, dtype: torch.dtype) -> list[Tensor]:
        """Each bucket's additive mask."""
        key = causal, window, dtype
        if key not in self._masks:
            self._masks[key] = []
            for real in self.real:
                visible = real[:, None, None, :]
                distance = np.arange(real.shape[1])[:, None] - np.arange(real.shape[1])
                if causal:
                    visible = visible & (distance >= 0)
                if window is not None:  # a padding query keeps its own key, so that its softmax stays finite
                    visible = (visible & (np.abs(distance) < window)) | (distance == 0)
                self._masks[key].append(self._tensor(np.where(visible, np.float32(0), np.float32("-inf"))).to(dtype))
        return self._masks[key]

    def _tensor(self, values: np.ndarray) -> Tensor:
        return torch.from_numpy(values).to(self.device, non_blocking=True)


class _Reorder(torch.autograd.Function):
    """A gather whose backward is a gather too: padding takes no gradient, so nothing needs adding up."""

    @staticmethod
    def forward(ctx: Any, values: Tensor, there: Tensor, back: Tensor, padding: Tensor | None) -> Tensor:
        ctx.there, ctx.back, ctx.padding = there, back, padding
        return values.index_select(0, there)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None, None]:
        gradient = gradient.index_select(0, ctx.back)
        return gradient if ctx.padding is None else gradient.index_fill_(0, ctx.padding, 0), None, None, None

    @staticmethod
    def jvp(ctx: Any, tangent: Tensor, *indices: Any) -> Tensor:
        return tangent.index_select(0, ctx.there)


def packed_attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    *,
    buckets: Buckets,  # required: an ordinary padded batch would silently lose its mask here
    dropout: float = 0.0,
    scaling: float | None = None,
    sliding_window: int | None = None,
    **unused: Any,
) -> tuple[Tensor, None]:
    _, heads, tokens, width = query.shape
    there, back, padding = buckets.routes(heads)
    sizes = [bucket.size * heads for bucket in buckets.tokens]
    scale = width**-0.5 if scaling is None else scaling

    def split(states: Tensor) -> list[Tensor]:
        ordered = _Reorder.apply(states.to(value.dtype).transpose(1, 2).reshape(-1, width), there, back, None)
        pieces = zip(ordered.split(sizes), buckets.tokens, strict=True)
        return [piece.view(len(bucket), heads, -1, width) for piece, bucket in pieces]

    masks = buckets.masks(bool(getattr(module, "is_causal", False)), sliding_window, value.dtype)
    outputs = []
    for q, k, v, mask in zip(split(query), split(key), split(value), masks, strict=True):
        if dropout and q.is_cpu:  # the fused CPU kernel has no dropout, and its fallback draws masks slowly
            weights = torch.add(mask, q @ k.transpose(2, 3), alpha=scale).softmax(-1)
            output = kernels.dropout(weights, dropout) @ v
        else:
            output = functional.scaled_dot_product_attention(q, k, v, mask, dropout, scale=scale)
        outputs.append(output.reshape(-1, width))
    return _Reorder.apply(torch.cat(outputs), back, there, padding).view(1, tokens, heads, width), None


AttentionInterface.register(PACKED_ATTENTION, packed_attention)
