"""Attention over a packed run of tokens, confined to each sequence."""

import copy
from collections.abc import Callable
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers import AttentionInterface

from .. import kernels
from ..kernels import to_device

PACKED_ATTENTION = "hf_mtl_packed"
LONG = 32  # tokens in a sequence, from which on choosing queries costs less than answering all

# Given a bucket's number, queries and keys, what to add to its attention scores.
Bias = Callable[[int, Tensor, Tensor], Tensor]


class Sequences(NamedTuple):
    """Where some sequences lie in a run of `tokens` tokens."""

    starts: np.ndarray
    lengths: np.ndarray
    tokens: int


class _Reorder(torch.autograd.Function):
    """A gather whose backward is a gather too: padding takes no gradient, so nothing needs adding up."""

    @staticmethod
    def forward(ctx: Any, values: Tensor, there: Tensor, back: Tensor, unused: Tensor) -> Tensor:
        ctx.there, ctx.back, ctx.unused = there, back, unused
        return values.index_select(0, there)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None, None]:
        return gradient.index_select(0, ctx.back).index_fill_(0, ctx.unused, 0), None, None, None

    @staticmethod
    def jvp(ctx: Any, tangent: Tensor, *indices: Any) -> Tensor:
        return tangent.index_select(0, ctx.there)


class _BucketLayout:
    """Moves queries, or keys and values, between the run and the buckets."""

    def __init__(
        self, sequences: Sequences, members: list[np.ndarray], device: torch.device, among: np.ndarray | None = None
    ) -> None:
        """With `among`, the sequences are runs of those tokens."""
        self._sequences, self._device = sequences, device
        self.real = [np.arange(sequences.lengths[bucket].max()) < sequences.lengths[bucket, None] for bucket in members]
        # [sequences, length] in each bucket; padding repeats the sequence's first token.
        self._tokens = [
            sequences.starts[bucket, None] + np.arange(real.shape[1]) * real
            for bucket, real in zip(members, self.real, strict=True)
        ]
        if among is not None:
            self._tokens = [among[tokens] for tokens in self._tokens]
        # One text needs no reordering.
        self._is_alone = among is None and len(sequences.starts) == 1 and sequences.starts[0] == 0
        self._cached_indices: dict[int, list[Tensor]] = {}

    def _indices(self, heads: int) -> list[Tensor]:
        """From [token, head] to [bucket, sequence, head, position], the way back, and what each leaves out."""
        if heads not in self._cached_indices:
            there = np.concatenate([(t[:, None] * heads + np.arange(heads)[:, None]).ravel() for t in self._tokens])
            real = np.concatenate([np.repeat(real, heads, axis=0).ravel() for real in self.real])
            back = np.full(self._sequences.tokens * heads, -1)
            back[there[real]] = np.flatnonzero(real)
            indices = there, np.maximum(back, 0), np.flatnonzero(back < 0), np.flatnonzero(~real)
            self._cached_indices[heads] = [to_device(index, self._device) for index in indices]
        return self._cached_indices[heads]

    def split(self, states: Tensor) -> list[Tensor]:
        """[1, tokens, heads, width] → each bucket's [sequences, heads, length, width]."""
        if self._is_alone:
            return [states[:, : self.real[0].size].transpose(1, 2)]
        *_, heads, width = states.shape
        there, back, outside, _ = self._indices(heads)
        pieces = _Reorder.apply(states.reshape(-1, width), there, back, outside).split(
            [r.size * heads for r in self.real]
        )
        return [piece.view(len(real), heads, -1, width) for piece, real in zip(pieces, self.real, strict=True)]

    def join(self, buckets: list[Tensor]) -> Tensor:
        _, heads, length, width = buckets[0].shape
        if self._is_alone:
            return functional.pad(buckets[0].transpose(1, 2), (0, 0, 0, 0, 0, self._sequences.tokens - length))
        there, back, _, padding = self._indices(heads)
        joined = torch.cat([bucket.reshape(-1, width) for bucket in buckets])
        return _Reorder.apply(joined, back, there, padding).view(1, -1, heads, width)


class Attention:
    """Knows where the sequences of a packed batch lie."""

    def attend(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        *,
        scale: float,
        dropout: float,
        causal: bool,
        window: int | None,
    ) -> Tensor:
        """Everything is [1, tokens, heads, width]. A token outside the sequences gets some finite output."""
        raise NotImplementedError


class Buckets(Attention):
    """Sequences grouped by similar length, each group padded to its longest.

    `keys` are the sequences that the queries attend to, if not their own.
    """

    def __init__(self, queries: Sequences, device: torch.device, keys: Sequences | None = None) -> None:
        self._queries, self._keys, self.device = queries, keys, device
        self.bias: Bias | None = None
        self.last: tuple[nn.Module, np.ndarray] | None = None  # an attention layer, and the tokens read after it
        self.members: list[np.ndarray] = []
        areas = queries.lengths * (keys or queries).lengths
        order = np.argsort(-areas, kind="stable")
        while len(order):
            # Another bucket costs about as much as a few hundred scores a sequence.
            near = areas[order] >= min(0.56 * areas[order[0]], areas[order[0]] - 400)
            self.members.append(order[near])
            order = order[~near]
        self._masks: dict[tuple[Any, ...], list[Tensor]] = {}

    @cached_property
    def queries(self) -> _BucketLayout:
        return _BucketLayout(self._queries, self.members, self.device)

    @cached_property
    def keys(self) -> _BucketLayout:
        return self.queries if self._keys is None else _BucketLayout(self._keys, self.members, self.device)

    def with_queries(self, tokens: np.ndarray) -> Buckets:
        """For attention without positions: only these tokens, and each sequence's first, get their true output."""
        starts, lengths, count = self._queries
        if len(starts) == 1 or lengths.max() < LONG:
            return self
        among = np.union1d(tokens, starts)
        firsts = among.searchsorted(starts)
        sequences = Sequences(firsts, among.searchsorted(starts + lengths) - firsts, count)
        fewer = copy.copy(self)
        fewer.keys, fewer.queries = self.keys, _BucketLayout(sequences, self.members, self.device, among)
        return fewer

    def distances(self, bucket: int) -> np.ndarray:
        """[queries, keys] how far each query stands after each key."""
        return np.arange(self.queries.real[bucket].shape[1])[:, None] - np.arange(self.keys.real[bucket].shape[1])

    def _additive_masks(self, causal: bool, window: int | None, dtype: torch.dtype) -> list[Tensor]:
        key = causal, window, dtype
        if key not in self._masks:
            self._masks[key] = []
            for bucket, real in enumerate(self.keys.real):
                visible = real[:, None, None, :]
                if causal:
                    visible = visible & (self.distances(bucket) >= 0)
                if window is not None:  # a padding query keeps its own key, so that its softmax stays finite
                    visible = (visible & (np.abs(self.distances(bucket)) < window)) | (self.distances(bucket) == 0)
                mask = np.where(visible, np.float32(0), np.float32("-inf"))
                self._masks[key].append(to_device(mask, self.device).to(dtype))
        return self._masks[key]

    def attend(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        *,
        scale: float,
        dropout: float,
        causal: bool = False,
        window: int | None = None,
        bias: Bias | None = None,
    ) -> Tensor:
        bias = bias or self.bias
        groups = query.shape[2] // key.shape[2]
        states = self.queries.split(query.to(value.dtype)), self.keys.split(key.to(value.dtype)), self.keys.split(value)
        outputs = []
        for bucket, (q, k, v, mask) in enumerate(
            zip(*states, self._additive_masks(causal, window, value.dtype), strict=True)
        ):
            if groups > 1:
                k, v = k.repeat_interleave(groups, 1), v.repeat_interleave(groups, 1)
            if bias is not None:
                mask = mask + bias(bucket, q, k).to(mask.dtype)
            if q.is_cpu and (dropout or mask.requires_grad):  # the fused CPU kernel does neither; its fallback is slow
                weights = torch.add(mask, q @ k.transpose(2, 3), alpha=scale).softmax(-1)
                outputs.append(kernels.dropout(weights, dropout) @ v)
            else:
                outputs.append(functional.scaled_dot_product_attention(q, k, v, mask, dropout, scale=scale))
        return self.queries.join(outputs)


def packed_attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    *,
    sequences: Attention | None = None,
    position_bias: Buckets | None = None,  # T5 hands its self- and cross-attention their own buckets this way
    dropout: float = 0.0,
    scaling: float | None = None,
    sliding_window: int | None = None,
    **unused: Any,
) -> tuple[Tensor, None]:
    attention = position_bias if sequences is None else sequences
    if not isinstance(attention, Attention):
        raise RuntimeError("A padded batch would lose its mask while the model is packing.")
    if isinstance(attention, Buckets) and attention.last is not None and module is attention.last[0]:
        attention = attention.with_queries(attention.last[1])
    return attention.attend(
        *(states.transpose(1, 2) for states in (query, key, value)),
        scale=query.shape[-1] ** -0.5 if scaling is None else scaling,
        dropout=dropout,
        causal=bool(getattr(module, "is_causal", False)),
        window=sliding_window,
    ), None


AttentionInterface.register(PACKED_ATTENTION, packed_attention)
