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

from .. import kernels
from ..batching.packing import PackedBatch, SetRowIds
from .attention import Bias, Buckets, to_device

Forwards = dict[nn.Module, Callable[..., Any]]


class Run(NamedTuple):
    """A pack on its way through a stack of layers."""

    pack: PackedBatch
    buckets: Buckets
    set_row_ids: SetRowIds


def _distance_bias(table: nn.Module, classify: Callable[[Tensor], Tensor], run: Run) -> Bias:
    """One bias for each head and class of distance. `classify` takes key positions minus query positions."""
    pack, buckets, set_row_ids = run
    longest = int(pack.lengths.max())
    classes = classify(torch.arange(longest - 1, -longest, -1, device=buckets.device))
    set_row_ids(np.repeat(pack.sequence_rows, len(classes)))
    values = table(classes.repeat(len(pack.lengths))).view(len(pack.lengths), len(classes), -1).transpose(1, 2)
    set_row_ids(pack.token_rows)
    biases = []
    for bucket, members in enumerate(buckets.members):
        places = to_device(buckets.distances(bucket) + longest - 1, buckets.device)
        own = values.index_select(0, to_device(members, buckets.device))
        biases.append(own.index_select(2, places.flatten()).unflatten(2, places.shape))
    return lambda bucket, query, key: biases[bucket]


def _heads(states: Tensor, heads: int) -> Tensor:
    return states.unflatten(-1, (heads, -1))


def mpnet(backbone: Any) -> Forwards:
    def forward(run: Run, **inputs: Tensor) -> BaseModelOutput:
        hidden, encoder = backbone.embeddings(**inputs), backbone.encoder
        run.buckets.bias = _distance_bias(encoder.relative_attention_bias, encoder.relative_position_bucket, run)
        for layer in encoder.layer:
            hidden = layer(hidden, run)[0]
        return BaseModelOutput(last_hidden_state=hidden)

    def attention(module: Any, hidden: Tensor, run: Run, *_: Any, **__: Any) -> tuple[Tensor]:
        states = (_heads(layer(hidden), module.num_attention_heads) for layer in (module.q, module.k, module.v))
        dropout = module.dropout.p * module.training
        return (
            module.o(run.buckets.attend(*states, scale=module.attention_head_size**-0.5, dropout=dropout).flatten(2)),
        )

    modules = [layer.attention.attn for layer in backbone.encoder.layer]
    return {backbone: forward, **{module: partial(attention, module) for module in modules}}


class _Relations(NamedTuple):
    """DeBERTa's embeddings of the distances that occur, once for each part."""

    embeddings: Tensor  # [parts × distances, width]
    rows: np.ndarray
    lookup: Callable[[int], tuple[Tensor, slice, Tensor]]  # a bucket's parts, its distances, and [queries, keys] places


def _relations(encoder: Any, run: Run) -> _Relations:
    pack, buckets, set_row_ids = run
    span, longest = len(encoder.rel_embeddings.weight) // 2, int(pack.lengths.max())
    later = encoder.get_rel_pos(torch.empty(1, longest, 1))[0, :, 0].numpy()  # the classes of distances 0, 1, …
    ids = np.clip(np.concatenate([-later[:0:-1], later]) + span, 0, 2 * span - 1)
    used = torch.arange(ids[0], ids[-1] + 1, device=buckets.device)
    rows = np.repeat(pack.first_rows, len(used))
    set_row_ids(rows)
    embeddings = encoder.rel_embeddings(used.repeat(len(pack.parts)))
    if "layer_norm" in encoder.norm_rel_ebd:
        embeddings = encoder.LayerNorm(embeddings)
    set_row_ids(pack.token_rows)

    @cache
    def lookup(bucket: int) -> tuple[Tensor, slice, Tensor]:
        parts = pack.first_rows.searchsorted(pack.sequence_rows[buckets.members[bucket]], side="right") - 1
        places = ids[buckets.distances(bucket) + longest - 1] - ids[0]
        first = places.min()
        return (
            to_device(parts, buckets.device),
            slice(first, places.max() + 1),
            to_device(places - first, buckets.device),
        )

    return _Relations(embeddings, rows, lookup)


def deberta(backbone: Any) -> Forwards:
    def forward(run: Run, **inputs: Tensor) -> BaseModelOutput:
        if not backbone.embeddings.position_biased_input:
            inputs["position_ids"] = torch.zeros_like(inputs["position_ids"])
        hidden, encoder = backbone.embeddings(**inputs), backbone.encoder
        relations = _relations(encoder, run) if encoder.relative_attention else None
        for layer in encoder.layer:
            hidden = layer(hidden, run, rel_embeddings=relations)[0]
        return BaseModelOutput(last_hidden_state=hidden)

    def attention(module: Any, hidden: Tensor, run: Run, *_: Any, rel_embeddings: _Relations | None, **__: Any) -> Any:
        heads, terms = module.num_attention_heads, [term for term in ("c2p", "p2c") if term in module.pos_att_type]
        states = [_heads(layer(hidden), heads) for layer in (module.query_proj, module.key_proj, module.value_proj)]
        scale = (module.attention_head_size * (1 + len(terms))) ** -0.5
        bias = None
        if rel_embeddings is not None and terms:
            run.set_row_ids(rel_embeddings.rows)
            embeddings, prefix = module.pos_dropout(rel_embeddings.embeddings), "" if module.share_att_key else "pos_"
            layers = {term: getattr(module, prefix + ("key_proj" if term == "c2p" else "query_proj")) for term in terms}
            tables = {
                term: _heads(layer(embeddings) * scale, heads)
                .unflatten(0, (len(run.pack.parts), -1))
                .permute(0, 2, 3, 1)
                for term, layer in layers.items()
            }
            run.set_row_ids(run.pack.token_rows)
            bias = partial(_disentangled_bias, tables, rel_embeddings)
        dropout = module.dropout.p * module.training
        return run.buckets.attend(*states, scale=scale, dropout=dropout, bias=bias).flatten(2), None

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
    def forward(stack: Any, run: Run, input_ids: Tensor, source: tuple[Run, Tensor] | None = None) -> BaseModelOutput:
        """`source` is the encoder's run, with the buckets of cross-attention, and its output."""
        hidden = stack.dropout(stack.embed_tokens(input_ids))
        first = stack.block[0].layer[0].SelfAttention
        classify = partial(
            first._relative_position_bucket,
            bidirectional=source is None,
            num_buckets=first.relative_attention_num_buckets,
            max_distance=first.relative_attention_max_distance,
        )
        run.buckets.bias = _distance_bias(first.relative_attention_bias, classify, run)
        cross, encoded = (None, None) if source is None else (source[0].buckets, source[1])
        on_source: Forwards = {}
        for block in stack.block if source else ():
            for layer in (block.layer[1].EncDecAttention.k, block.layer[1].EncDecAttention.v):
                on_source[layer] = partial(_on_other_tokens, layer.forward, source and source[0], run)
        with kernels.replaced_forwards(on_source):
            for block in stack.block:
                hidden = block(hidden, None, run.buckets, encoded, None, cross)[0]
        return BaseModelOutput(last_hidden_state=stack.dropout(stack.final_layer_norm(hidden)))

    return {stack: partial(forward, stack) for stack in (backbone.encoder, backbone.decoder)}


def _on_other_tokens(forward: Callable[[Tensor], Tensor], other: Any, run: Run, states: Tensor) -> Tensor:
    run.set_row_ids(other.pack.token_rows)
    output = forward(states)
    run.set_row_ids(run.pack.token_rows)
    return output
