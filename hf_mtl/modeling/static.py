"""Run a backbone on inputs of few shapes. Where its sequences begin and end is data on the device."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional
from transformers import PreTrainedModel

from ..batching.packing import PackedBatch, SetRowIds, extended
from ..gradients.static import StaticEngine
from ..kernels import to_device
from .attention import Attention

_TOKEN_STEP = 256
_SEQUENCE_STEP = 8
_MOST_PADDED_TOKENS = 2**15  # beyond which a pass is bound by arithmetic, and buckets of similar lengths do less


class StaticShape(NamedTuple):
    tokens: int
    sequences: int
    longest: int

    @classmethod
    def of(cls, lengths: np.ndarray, *, shortest: int) -> StaticShape:
        """Large batches grow by at most an eighth. There are always enough spare sequences to hold the filler."""
        tokens = int(lengths.sum())
        step = max(_TOKEN_STEP, 2 ** tokens.bit_length() // 16)
        longest = max(shortest, 2 ** (int(lengths.max()) - 1).bit_length())
        sequences = len(lengths) + -(-step // longest)
        return cls(tokens + -tokens % step, sequences + -sequences % _SEQUENCE_STEP, longest)

    def boundaries(self, lengths: np.ndarray) -> np.ndarray:
        """[sequences + 1]. The filler forms sequences too, as a kernel leaves garbage elsewhere. The rest are empty."""
        filled = np.concatenate([[0], extended(lengths, self.sequences - len(lengths), self.longest)])
        return np.minimum(filled.cumsum(), self.tokens).astype(np.int32)


class FlashAttention(Attention):
    """The kernel beneath `torch.nn.attention.varlen`, which itself offers no dropout."""

    def __init__(self, boundaries: Tensor, longest: int) -> None:
        self._boundaries, self._longest = boundaries, longest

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
        states = [states.squeeze(0).to(value.dtype) for states in (query, key, value)]
        reach = (
            {} if window is None else {"window_size_left": window - 1, "window_size_right": 0 if causal else window - 1}
        )
        boundaries, longest = self._boundaries, self._longest
        return torch.ops.aten._flash_attention_forward(
            *states, boundaries, boundaries, longest, longest, dropout, causal, False, scale=scale, **reach
        )[0].unsqueeze(0)


class PaddedAttention(Attention):
    """For any device and precision: within attention alone, each sequence is padded to the longest."""

    def __init__(self, boundaries: Tensor, longest: int, tokens: int) -> None:
        boundaries = boundaries.long()
        positions, every = (torch.arange(count, device=boundaries.device) for count in (longest, tokens))
        places = boundaries[:-1, None] + positions
        sequences = torch.searchsorted(boundaries, every, right=True) - 1
        self._there = places.clamp(max=tokens - 1).flatten()
        self._back = sequences * longest + every - boundaries[sequences]
        self._real = (places < boundaries[1:, None])[:, None, None]
        self._distances = positions[:, None] - positions
        self._masks: dict[tuple[bool, int | None], Tensor] = {}

    def _mask(self, causal: bool, window: int | None) -> Tensor:
        if (causal, window) not in self._masks:
            visible = self._real & (self._distances >= 0) if causal else self._real
            if window is not None:
                visible = visible & (self._distances.abs() < window)
            # A padding query keeps its own key, so that its softmax stays finite.
            self._masks[causal, window] = visible | (self._distances == 0)
        return self._masks[causal, window]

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
        q, k, v = (
            states.squeeze(0)
            .to(value.dtype)
            .index_select(0, self._there)
            .unflatten(0, (len(self._real), -1))
            .transpose(1, 2)
            for states in (query, key, value)
        )
        if (groups := q.shape[1] // k.shape[1]) > 1:
            k, v = k.repeat_interleave(groups, 1), v.repeat_interleave(groups, 1)
        output = functional.scaled_dot_product_attention(q, k, v, self._mask(causal, window), dropout, scale=scale)
        return output.transpose(1, 2).flatten(0, 1).index_select(0, self._back).unsqueeze(0)


def static_states(
    engine: StaticEngine,
    backbone: PreTrainedModel,
    packed: PackedBatch,
    inputs: Mapping[str, Tensor],
    options: Mapping[str, Any],
    set_row_ids: SetRowIds,
) -> Tensor | None:
    """The backbone's output [tokens, width] for `inputs` [tokens] on the host, or None if buckets would be faster."""
    flash = engine.speedups.flash_attention and torch.backends.cuda.flash_sdp_enabled()  # forward mode turns it off
    lengths = packed.lengths
    shape = StaticShape.of(lengths, shortest=128 if flash else 32)
    if not flash and shape.sequences * shape.longest > _MOST_PADDED_TOKENS:
        return None
    tokens = int(lengths.sum())
    *filled, row_ids = (
        extended(values.numpy()[:tokens], shape.tokens - tokens) for values in (*inputs.values(), packed.row_ids)
    )
    set_row_ids(torch.from_numpy(row_ids))
    tensors = [to_device(values, backbone.device) for values in (np.stack(filled), shape.boundaries(lengths))]
    return engine.run(_states, tensors, (backbone, tuple(inputs), tuple(options.items()), shape.longest, flash))


def _states(
    values: Tensor,
    boundaries: Tensor,
    backbone: PreTrainedModel,
    names: tuple[str, ...],
    options: tuple[tuple[str, Any], ...],
    longest: int,
    flash: bool,
) -> Tensor:
    attention = FlashAttention(boundaries, longest) if flash else PaddedAttention(boundaries, longest, values.shape[1])
    inputs = {name: values[number, None] for number, name in enumerate(names)}
    # Nothing reads the mask, but without one GPT-2 would look at the tokens, to warn of padding.
    inputs["attention_mask"] = torch.ones_like(inputs["input_ids"])
    return backbone(**inputs, **dict(options), sequences=attention)[0].squeeze(0)
