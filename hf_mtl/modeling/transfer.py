"""Covariance alignment and a shared bottleneck (Wu, Zhang and Ré, 2020). Both are linear, and fold into exports."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from ..batching.packing import PackedBatch, SetRowIds


def new_alignment(backbone: PreTrainedModel) -> nn.Linear:
    """A square map of one task's token embeddings, which starts as the identity."""
    width = backbone.get_input_embeddings().weight.shape[1]
    layer = nn.Linear(width, width, bias=False, device=backbone.device, dtype=backbone.dtype)
    nn.init.eye_(layer.weight)
    return layer


def align(
    embeddings: Tensor, packed: PackedBatch, alignments: Sequence[nn.Module | None], set_row_ids: SetRowIds
) -> Tensor:
    """Apply each part's alignment, if it has one, to its tokens."""
    row_ids = packed.row_ids.tensor_split(packed.token_offsets[1:-1])
    pieces = list(embeddings.split([len(ids) for ids in row_ids], 1))
    for part, alignment in enumerate(alignments):
        if alignment is not None:
            set_row_ids(row_ids[part])
            pieces[part] = alignment(pieces[part]).to(embeddings.dtype)
    set_row_ids(packed.row_ids)
    return torch.cat(pieces, 1)


class Bottleneck(nn.Module):
    """Makes every head see the backbone's output through the same `width` directions."""

    def __init__(self, backbone: PreTrainedModel, width: int) -> None:
        super().__init__()
        hidden = backbone.config.hidden_size
        self.down, self.up = nn.Linear(hidden, width, bias=False), nn.Linear(width, hidden, bias=False)
        with torch.no_grad():  # a random projection that keeps lengths on average
            nn.init.orthogonal_(self.down.weight)
            self.up.weight.copy_(self.down.weight.T * (hidden / width) ** 0.5)
        self.to(backbone.device, backbone.dtype)

    def forward(self, states: Tensor) -> Tensor:
        return self.up(self.down(states))

    @torch.no_grad()
    def fold_into(self, stock: PreTrainedModel, inputs: Tensor) -> None:
        """Every covered head begins with a linear layer, the first one to run after the backbone's own layers."""
        pooler = getattr(stock.base_model, "pooler", None)
        inside = set(stock.base_model.modules()) - set(pooler.modules() if pooler is not None else ())
        ran: list[nn.Linear] = []
        layers = [module for module in stock.modules() if isinstance(module, nn.Linear) and module not in inside]
        hooks = [layer.register_forward_pre_hook(lambda layer, _: ran.append(layer)) for layer in layers]  # type: ignore[arg-type]
        stock(input_ids=inputs)
        for hook in hooks:
            hook.remove()
        ran[0].weight.copy_(ran[0].weight @ (self.up.weight @ self.down.weight).to(ran[0].weight))
