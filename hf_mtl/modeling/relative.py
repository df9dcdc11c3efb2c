"""Packed passes for the backbones with relative positions, whose own `forward` builds a tokens × tokens table.

Each sequence (for DeBERTa, each part) looks its distances up for itself, so the tables' gradients split like any other.
"""

from collections.abc import Callable
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from transformers.modeling_outputs import BaseModelOutput

from .. import compat, kernels
from ..batching.packing import PackedBatch, SetRowIds
from ..kernels import to_device
from .attention import Bias, Buckets

Forwards = dict[nn.Module, Callable[..., Any]]


class ForwardContext(NamedTuple):
    """A packed batch on its way through a stack of layers."""

    packed: PackedBatch
    buckets: Buckets
    set_row_ids: SetRowIds


def _distance_bias(table: nn.Module, classify: Callable[[Tensor], Tensor], context: ForwardContext) -> Bias:
    """One bias for each head and class of distance. `classify` takes key positions minus query positions."""
    packed, buckets, set_row_ids = context
    longest = int(packed.lengths.max())
    classes = classify(torch.arange(longest - 1, -longest, -1, device=buckets.device))
    set_row_ids(torch.from_numpy(packed.sequence_row_ids.numpy().repeat(len(classes))))
    values = table(classes.repeat(len(packed.lengths))).view(len(packed.lengths), len(classes), -1).transpose(1, 2)
    set_row_ids(packed.row_ids)
    biases = []
    for bucket, members in enumerate(buckets.members):
        places = to_device(buckets.distances(bucket) + longest - 1, buckets.device)
        in_bucket = values.index_select(0, to_device(members, buckets.device))
        biases.append(in_bucket.index_select(2, places.flatten()).unflatten(2, places.shape))
    return lambda bucket, query, key: biases[bucket]


def _heads(states: Tensor, heads: int) -> Tensor:
    return states.unflatten(-1, (heads, -1))


def mpnet(backbone: Any) -> Forwards:
    def forward(context: ForwardContext, **inputs: Tensor) -> BaseModelOutput:
        hidden, encoder = backbone.embeddings(**inputs), backbone.encoder
        context.buckets.bias = _distance_bias(
            encoder.relative_attention_bias, encoder.relative_position_bucket, context
        )
        for layer in encoder.layer:
            hidden = layer(hidden, context)[0]
        return BaseModelOutput(last_hidden_state=hidden)

    def attention(module: Any, hidden: Tensor, context: ForwardContext, *_: Any, **__: Any) -> tuple[Tensor]:
        states = (_heads(layer(hidden), module.num_attention_heads) for layer in (module.q, module.k, module.v))
        dropout = module.dropout.p * module.training
        return (
            module.o(
                context.buckets.attend(*states, scale=module.attention_head_size**-0.5, dropout=dropout).flatten(2)
            ),
        )

    modules = [layer.attention.attn for layer in backbone.encoder.layer]
    return {backbone: forward, **{module: partial(attention, module) for module in modules}}


class _Relations(NamedTuple):
    """DeBERTa's embeddings of the distances that occur, once for each part."""

    embeddings: Tensor  # [parts × distances, width]
    row_ids: Tensor
    lookup: Callable[[int], tuple[Tensor, slice, Tensor]]  # a bucket's parts, its distances, and [queries, keys] places


def _relations(encoder: Any, context: ForwardContext) -> _Relations:
    packed, buckets, set_row_ids = context
    span, longest = len(encoder.rel_embeddings.weight) // 2, int(packed.lengths.max())
    later = encoder.get_rel_pos(torch.empty(1, longest, 1))[0, :, 0].numpy()  # the classes of distances 0, 1, …
    ids = np.clip(np.concatenate([-later[:0:-1], later]) + span, 0, 2 * span - 1)
    used = torch.arange(ids[0], ids[-1] + 1, device=buckets.device)
    row_offsets = packed.row_offsets.numpy()
    row_ids = torch.from_numpy(row_offsets[:-1].repeat(len(used)))
    set_row_ids(row_ids)
    embeddings = encoder.rel_embeddings(used.repeat(len(packed.parts)))
    if "layer_norm" in encoder.norm_rel_ebd:
        embeddings = encoder.LayerNorm(embeddings)
    set_row_ids(packed.row_ids)

    @cache
    def lookup(bucket: int) -> tuple[Tensor, slice, Tensor]:
        parts = row_offsets.searchsorted(packed.sequence_row_ids.numpy()[buckets.members[bucket]], side="right") - 1
        places = ids[buckets.distances(bucket) + longest - 1] - ids[0]
        first = places.min()
        return (
            to_device(parts, buckets.device),
            slice(first, places.max() + 1),
            to_device(places - first, buckets.device),
        )

    return _Relations(embeddings, row_ids, lookup)


def deberta(backbone: Any) -> Forwards:
    def forward(context: ForwardContext, **inputs: Tensor) -> BaseModelOutput:
        if not backbone.embeddings.position_biased_input:
            inputs["position_ids"] = torch.zeros_like(inputs["position_ids"])
        hidden, encoder = backbone.embeddings(**inputs), backbone.encoder
        relations = _relations(encoder, context) if encoder.relative_attention else None
        for layer in encoder.layer:
            hidden = layer(hidden, context, rel_embeddings=relations)[0]
        return BaseModelOutput(last_hidden_state=hidden)

    def attention(
        module: Any, hidden: Tensor, context: ForwardContext, *_: Any, rel_embeddings: _Relations | None, **__: Any
    ) -> Any:
        heads, terms = module.num_attention_heads, [term for term in ("c2p", "p2c") if term in module.pos_att_type]
        states = [_heads(layer(hidden), heads) for layer in (module.query_proj, module.key_proj, module.value_proj)]
        scale = (module.attention_head_size * (1 + len(terms))) ** -0.5
        bias = None
        if rel_embeddings is not None and terms:
            context.set_row_ids(rel_embeddings.row_ids)
            embeddings, prefix = module.pos_dropout(rel_embeddings.embeddings), "" if module.share_att_key else "pos_"
            layers = {term: getattr(module, prefix + ("key_proj" if term == "c2p" else "query_proj")) for term in terms}
            tables = {
                term: _heads(layer(embeddings) * scale, heads)
                .unflatten(0, (len(context.packed.parts), -1))
                .permute(0, 2, 3, 1)
                for term, layer in layers.items()
            }
            context.set_row_ids(context.packed.row_ids)
            bias = partial(_disentangled_bias, tables, rel_embeddings)
        dropout = module.dropout.p * module.training
        return context.buckets.attend(*states, scale=scale, dropout=dropout, bias=bias).flatten(2), None

    modules = [layer.attention.self for layer in backbone.encoder.layer]
    return {backbone: forward, **{module: partial(attention, module) for module in modules}}


def _disentangled_bias(
    tables: dict[str, Tensor], relations: _Relations, bucket: int, query: Tensor, key: Tensor
) -> Tensor:
    parts, distances, places = relations.lookup(bucket)
    terms = []
    for term, table in tables.items():
        scores = (query if term == "c2p" else key) @ table[..., distances].index_select(0, parts).to(query.dtype)
        if term == "c2p":
            terms.append(scores.gather(3, places.expand(*scores.shape[:2], -1, -1)))
        else:
            terms.append(scores.gather(3, places.T.expand(*scores.shape[:2], -1, -1)).transpose(2, 3))
    return sum(terms[1:], terms[0])


def t5(backbone: Any) -> Forwards:
    def forward(
        stack: Any, context: ForwardContext, input_ids: Tensor, source: tuple[ForwardContext, Tensor] | None = None
    ) -> BaseModelOutput:
        """`source` is the encoder's context, with the buckets of cross-attention, and its output."""
        hidden = stack.dropout(stack.embed_tokens(input_ids))
        first = stack.block[0].layer[0].SelfAttention
        classify = compat.t5_distance_classes(first, bidirectional=source is None)
        context.buckets.bias = _distance_bias(first.relative_attention_bias, classify, context)
        cross, encoded = (None, None) if source is None else (source[0].buckets, source[1])
        on_source: Forwards = {}
        for block in stack.block if source else ():
            for layer in (block.layer[1].EncDecAttention.k, block.layer[1].EncDecAttention.v):
                on_source[layer] = partial(_on_other_tokens, layer.forward, source and source[0], context)
        with kernels.replaced_forwards(on_source):
            for block in stack.block:
                hidden = block(hidden, None, context.buckets, encoded, None, cross)[0]
        return BaseModelOutput(last_hidden_state=stack.dropout(stack.final_layer_norm(hidden)))

    return {stack: partial(forward, stack) for stack in (backbone.encoder, backbone.decoder)}


def _on_other_tokens(
    forward: Callable[[Tensor], Tensor], other: Any, context: ForwardContext, states: Tensor
) -> Tensor:
    context.set_row_ids(other.packed.row_ids)
    output = forward(states)
    context.set_row_ids(context.packed.row_ids)
    return output
