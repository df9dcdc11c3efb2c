"""Run a covered backbone over a whole pack in one pass."""

import inspect
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import cache
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from .. import kernels
from ..batching.packing import PackedBatch, SetRowIds, TaskInputs, extended
from ..batching.rows import starts
from ..tasks import Task
from .attention import PACKED_ATTENTION, Buckets, Sequences, to_device
from .families import Family, first_position
from .relative import Run

_signature = cache(inspect.signature)


class Read(NamedTuple):
    """The tokens, counted within their part, at which a task's head wants the backbone's output."""

    part: int
    task: Task
    tokens: np.ndarray


def takes_token_types(backbone: PreTrainedModel) -> bool:
    return "token_type_ids" in _signature(type(backbone).forward).parameters


class PackedPass:
    def __init__(self, backbone: PreTrainedModel, family: Family, *, prune: bool) -> None:
        """With `prune`, the last layer finishes only the tokens that a head reads."""
        self._backbone = backbone
        self._family = family
        self._prunes = prune and family.tail is not None
        self._takes_token_types = takes_token_types(backbone)
        self._wanted: tuple[np.ndarray, Tensor, SetRowIds] | None = None

    @contextmanager
    def installed(self) -> Iterator[None]:
        backbone, family = self._backbone, self._family
        stacks = [backbone, backbone.encoder, backbone.decoder] if backbone.config.is_encoder_decoder else [backbone]
        with ExitStack() as undo:
            undo.enter_context(kernels.replaced_forwards(family.forwards(backbone) if family.forwards else {}))
            for config in (stack.config for stack in stacks):
                undo.callback(setattr, config, "_attn_implementation", config._attn_implementation)
                config._attn_implementation = PACKED_ATTENTION
            if self._prunes and family.tail:
                undo.enter_context(self._in_last_layer(family.tail).register_forward_pre_hook(self._keep_wanted_tokens))
            yield

    def _in_last_layer(self, path: str) -> nn.Module:
        return self._backbone.get_submodule(path.format(last=self._backbone.config.num_hidden_layers - 1))

    def features(self, pack: PackedBatch, reads: Sequence[Read], set_row_ids: SetRowIds) -> list[Tensor]:
        """The backbone's output [tokens, width] for each read."""
        if self._backbone.config.is_encoder_decoder:
            hidden, places = self._encode_and_decode(pack, reads, set_row_ids)
        else:
            hidden, places = self._encode(
                pack, [read.tokens + pack.first_tokens[read.part] for read in reads], set_row_ids
            )
        return [hidden.index_select(0, self._tensor(own)) for own in places]

    def _encode(
        self, pack: PackedBatch, reads: list[np.ndarray], set_row_ids: SetRowIds
    ) -> tuple[Tensor, list[np.ndarray]]:
        inputs = {"input_ids": pack.input_ids, "position_ids": _position_ids(pack, first_position(self._backbone))}
        if pack.token_type_ids is not None and self._takes_token_types:
            inputs["token_type_ids"] = pack.token_type_ids
        wanted = np.unique(np.concatenate([[0], *reads]))
        wanted = extended(wanted, kernels.filler(len(wanted)))  # nothing reads the repeats
        self._wanted, run = None, self._run(pack, set_row_ids)
        if self._prunes and len(wanted) < len(pack.input_ids):
            self._wanted = pack.token_rows[wanted], self._tensor(wanted), set_row_ids
            reads = [wanted.searchsorted(tokens) for tokens in reads]
            if self._family.last_attention:
                run.buckets.last = self._in_last_layer(self._family.last_attention), wanted
        how = {"run": run} if self._family.forwards else {"buckets": run.buckets}
        cache = {"use_cache": False} if self._family.reads_last_token else {}
        tensors = {name: self._tensor(values)[None] for name, values in inputs.items()}
        return self._backbone(**tensors, **how, **cache)[0][0], reads

    def _keep_wanted_tokens(self, _: nn.Module, inputs: tuple[Tensor, ...]) -> tuple[Tensor, ...] | None:
        if self._wanted is None:
            return None
        rows, tokens, set_row_ids = self._wanted
        set_row_ids(rows)
        return tuple(states.index_select(1, tokens) for states in inputs)

    def _encode_and_decode(
        self, pack: PackedBatch, reads: Sequence[Read], set_row_ids: SetRowIds
    ) -> tuple[Tensor, list[np.ndarray]]:
        """A tagger reads the encoder. The decoder gets each target, or for other heads the input again, shifted."""
        translated = {read.part for read in reads if read.task.spec.has_target_sequence}
        decoded = {read.part for read in reads if not _reads_encoder(read.task)}
        sides: list[list[np.ndarray]] = [[], []]
        for number, part in enumerate(pack.parts):
            odd = np.arange(len(part.rows.lengths)) % 2 == 1
            sides[0].append(~odd if number in translated else np.full(len(odd), True))
            sides[1].append(odd if number in translated else np.full(len(odd), number in decoded))
        source, target = (
            PackedBatch(
                [TaskInputs(part.rows.only(kept), part.tasks) for part, kept in zip(pack.parts, side, strict=True)]
            )
            for side in sides
        )
        encoding = self._run(source, set_row_ids)
        hidden = self._backbone.encoder(encoding, self._tensor(source.input_ids)[None])[0]
        if decoded:
            decoding = self._run(target, set_row_ids)
            own = np.concatenate([np.full(kept.sum(), number in decoded) for number, kept in enumerate(sides[0])])
            keys = Sequences(starts(source.lengths)[own], source.lengths[own], len(source.input_ids))
            cross = encoding._replace(buckets=Buckets(_sequences(target), self._backbone.device, keys))
            start = self._backbone.config.decoder_start_token_id
            shifted = self._tensor(np.where(target.position_ids == 0, start, np.roll(target.input_ids, 1)))
            hidden = torch.cat([hidden, self._backbone.decoder(decoding, shifted[None], (cross, hidden))[0]], 1)
        places = []
        for number, task, tokens in reads:
            side, first = (
                (0, source.first_tokens) if _reads_encoder(task) else (1, target.first_tokens + len(source.input_ids))
            )
            places.append(
                first[number] + np.repeat(sides[side][number], pack.parts[number].rows.lengths).cumsum()[tokens] - 1
            )
        return hidden[0], places

    def _run(self, pack: PackedBatch, set_row_ids: SetRowIds) -> Run:
        set_row_ids(pack.token_rows)
        return Run(pack, Buckets(_sequences(pack), self._backbone.device), set_row_ids)

    def _tensor(self, values: np.ndarray) -> Tensor:
        return to_device(values, self._backbone.device)


def _position_ids(pack: PackedBatch, first: int) -> np.ndarray:
    """Models that count from their padding id also skip that token where a text spells it out."""
    if not first or not (skipped := pack.input_ids == first - 1).any():
        return pack.position_ids + first
    before = skipped.cumsum() - skipped
    since_start = before - before[np.arange(len(before)) - pack.position_ids]
    return np.where(skipped, first - 1, pack.position_ids + first - since_start)


def _sequences(pack: PackedBatch) -> Sequences:
    return Sequences(starts(pack.lengths), pack.lengths, len(pack.input_ids))


def _reads_encoder(task: Task) -> bool:
    return task.spec.reads == "words" and not task.spec.has_target_sequence
