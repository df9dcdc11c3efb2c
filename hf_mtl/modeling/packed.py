"""Run a covered backbone over a whole packed batch in one pass."""

import inspect
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import cache
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from .. import compat, kernels
from ..batching.packing import PackedBatch, SetRowIds, TaskInputs, extended
from ..gradients.static import StaticEngine
from ..kernels import to_device
from ..tasks import Task
from .attention import PACKED_ATTENTION, Buckets, Sequences
from .families import Family, first_position
from .relative import ForwardContext
from .static import static_states

_signature = cache(inspect.signature)


class HeadTokens(NamedTuple):
    """The tokens, counted within their part, at which a task's head wants the backbone's output."""

    part: int
    task: Task
    tokens: np.ndarray


def takes_token_types(backbone: PreTrainedModel) -> bool:
    return "token_type_ids" in _signature(type(backbone).forward).parameters


class PackedPass:
    def __init__(self, backbone: PreTrainedModel, family: Family, *, prune: bool, static: StaticEngine | None) -> None:
        """With `prune`, the last layer finishes only the tokens that a head reads. Static shapes rule that out."""
        self._backbone = backbone
        self._family = family
        self._prunes = prune and family.tail is not None and static is None
        self._static = static
        self._takes_token_types = takes_token_types(backbone)
        self._wanted: tuple[Tensor, Tensor, SetRowIds] | None = None

    @contextmanager
    def installed(self) -> Iterator[None]:
        backbone, family = self._backbone, self._family
        stacks = [backbone, backbone.encoder, backbone.decoder] if backbone.config.is_encoder_decoder else [backbone]
        with ExitStack() as undo:
            undo.enter_context(kernels.replaced_forwards(family.forwards(backbone) if family.forwards else {}))
            for stack in stacks:
                undo.enter_context(compat.using_attention(stack.config, PACKED_ATTENTION))
            if self._prunes and family.tail:
                undo.enter_context(self._in_last_layer(family.tail).register_forward_pre_hook(self._keep_wanted_tokens))
            yield

    def _in_last_layer(self, path: str) -> nn.Module:
        return self._backbone.get_submodule(path.format(last=self._backbone.config.num_hidden_layers - 1))

    def features(
        self, packed: PackedBatch, reads: Sequence[HeadTokens], set_row_ids: SetRowIds, *, keep_shape: bool = False
    ) -> list[Tensor]:
        """The backbone's output [tokens, width] for each read. With `keep_shape`, it gets no further filler."""
        if self._backbone.config.is_encoder_decoder:
            hidden, places = self._encode_and_decode(packed, reads, set_row_ids)
        else:
            places = [packed.tokens(read.part, read.tokens) for read in reads]
            hidden, places = self._encode(packed, places, set_row_ids, None if keep_shape else self._static)
        # In one gather, since the gradient of each is as large as `hidden`.
        found = hidden.index_select(0, self._tensor(np.concatenate(places)))
        return [found] if len(places) == 1 else list(found.split([len(tokens) for tokens in places]))

    def _encode(
        self, packed: PackedBatch, reads: list[np.ndarray], set_row_ids: SetRowIds, static: StaticEngine | None
    ) -> tuple[Tensor, list[np.ndarray]]:
        inputs = {"input_ids": packed.input_ids, "position_ids": _position_ids(packed, first_position(self._backbone))}
        if packed.token_type_ids is not None and self._takes_token_types:
            inputs["token_type_ids"] = packed.token_type_ids
        cache = {"use_cache": False} if self._family.reads_last_token else {}
        if static and (hidden := static_states(static, self._backbone, packed, inputs, cache, set_row_ids)) is not None:
            return hidden, reads
        wanted = np.unique(np.concatenate([[0], *reads]))
        wanted = extended(wanted, kernels.filler(len(wanted)))  # nothing reads the repeats
        self._wanted, context = None, self._context(packed, set_row_ids)
        if self._prunes and len(wanted) < len(packed.input_ids):
            self._wanted = packed.row_ids_at(wanted), self._tensor(wanted), set_row_ids
            reads = [wanted.searchsorted(tokens) for tokens in reads]
            if self._family.last_attention:
                context.buckets.last = self._in_last_layer(self._family.last_attention), wanted
        how = {"context": context} if self._family.forwards else {"sequences": context.buckets}
        tensors = {name: self._tensor(values)[None] for name, values in inputs.items()}
        return self._backbone(**tensors, **how, **cache)[0].squeeze(0), reads

    def _keep_wanted_tokens(self, _: nn.Module, inputs: tuple[Tensor, ...]) -> tuple[Tensor, ...] | None:
        if self._wanted is None:
            return None
        row_ids, tokens, set_row_ids = self._wanted
        set_row_ids(row_ids)
        return tuple(states.index_select(1, tokens) for states in inputs)

    def _encode_and_decode(
        self, packed: PackedBatch, reads: Sequence[HeadTokens], set_row_ids: SetRowIds
    ) -> tuple[Tensor, list[np.ndarray]]:
        """A tagger reads the encoder. The decoder gets each target, or for other heads the input again, shifted."""
        translated = {read.part for read in reads if read.task.spec.has_target_sequence}
        decoded = {read.part for read in reads if not _reads_encoder(read.task)}
        sides: list[list[np.ndarray]] = [[], []]
        for number, part in enumerate(packed.parts):
            odd = np.arange(len(part.rows.lengths)) % 2 == 1
            sides[0].append(~odd if number in translated else np.full(len(odd), True))
            sides[1].append(odd if number in translated else np.full(len(odd), number in decoded))
        source, target = (
            PackedBatch(
                [TaskInputs(part.rows.only(kept), part.tasks) for part, kept in zip(packed.parts, side, strict=True)]
            )
            for side in sides
        )
        encoding = self._context(source, set_row_ids)
        hidden = self._backbone.encoder(encoding, self._tensor(source.input_ids)[None])[0]
        if decoded:
            decoding = self._context(target, set_row_ids)
            attended = np.concatenate([np.full(kept.sum(), number in decoded) for number, kept in enumerate(sides[0])])
            keys = Sequences(source.cu_seqlens.numpy()[:-1][attended], source.lengths[attended], len(source.input_ids))
            cross = encoding._replace(buckets=Buckets(_sequences(target), self._backbone.device, keys))
            start = self._backbone.config.decoder_start_token_id
            shifted = self._tensor(target.input_ids.roll(1).masked_fill_(target.position_ids == 0, start))
            hidden = torch.cat([hidden, self._backbone.decoder(decoding, shifted[None], (cross, hidden))[0]], 1)
        places = []
        for number, task, tokens in reads:
            side, batch, before = (0, source, 0) if _reads_encoder(task) else (1, target, len(source.input_ids))
            within = np.repeat(sides[side][number], packed.parts[number].rows.lengths).cumsum()[tokens] - 1
            places.append(before + batch.tokens(number, within))
        return hidden[0], places

    def _context(self, packed: PackedBatch, set_row_ids: SetRowIds) -> ForwardContext:
        set_row_ids(packed.row_ids)
        return ForwardContext(packed, Buckets(_sequences(packed), self._backbone.device), set_row_ids)

    def _tensor(self, values: np.ndarray | Tensor) -> Tensor:
        return to_device(values, self._backbone.device)


def _position_ids(packed: PackedBatch, first: int) -> Tensor:
    """Models that count from their padding id also skip that token where a text spells it out."""
    if not first or not (skipped := packed.input_ids == first - 1).any():
        return packed.position_ids + first
    before = skipped.cumsum(0) - skipped.long()
    since_start = before - before[torch.arange(len(before)) - packed.position_ids]
    return torch.where(skipped, first - 1, packed.position_ids + first - since_start)


def _sequences(packed: PackedBatch) -> Sequences:
    return Sequences(packed.cu_seqlens.numpy()[:-1], packed.lengths, len(packed.input_ids))


def _reads_encoder(task: Task) -> bool:
    return task.spec.reads == "words" and not task.spec.has_target_sequence
