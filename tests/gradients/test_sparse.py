"""The engine for a script's own losses, against plain autograd."""

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from hf_mtl.gradients import sparse
from hf_mtl.gradients.parameters import ParameterTable
from hf_mtl.gradients.segments import SlotLoss
from hf_mtl.gradients.store import GradientStore
from tests import reference


class Awkward(nn.Module):
    """It masks tokens, works in place, recomputes, transforms, and takes a derivative within its forward pass."""

    def __init__(self):
        super().__init__()
        self.table, self.first = nn.Embedding(9, 4, padding_idx=0), nn.Linear(4, 6)
        self.frozen, self.last = nn.Linear(6, 6).requires_grad_(False), nn.Linear(6, 3, bias=False)

    def forward(self, ids):
        embedded = self.table(ids)
        hidden = checkpoint(self.frozen, self.first(embedded).relu_(), use_reentrant=False)
        logits = self.last(input=hidden.tanh()) * (ids != 0)[..., None]
        [slope] = torch.autograd.grad(logits[:, 0].square().sum(), embedded, create_graph=True)
        mapped = torch.vmap(self.last)(hidden)
        return [logits.square().mean(), -logits[:, 1].abs().sum(), slope.square().sum(), mapped.sum(), 0 * logits.sum()]


@pytest.mark.parametrize("seed", range(5))
def test_each_slot_holds_the_plain_gradient(monkeypatch, seed):
    monkeypatch.setattr(sparse, "_SMALLEST_PRODUCT", 0)
    torch.manual_seed(seed)
    model, ids = Awkward().double(), torch.randint(9, (3, 5)) * torch.randint(2, (3, 5))
    engine = sparse.SparseEngine(model)
    parameters = engine.parameters
    store = GradientStore(ParameterTable(parameters, {}), engine.tables)
    store.begin(5)
    engine.backward(lambda _: [SlotLoss(slot, range(1), loss) for slot, loss in enumerate(model(ids))], store)
    store.finish()
    assert not model.table.sparse and "forward" not in vars(model.first)
    for slot, loss in enumerate(model(ids)):
        plain = torch.autograd.grad(loss, parameters, retain_graph=True, materialize_grads=True)
        expected = torch.cat([gradient.flatten() for gradient in plain])
        torch.testing.assert_close(reference.flat(store.gradient(slot), parameters), expected)


def test_a_gradient_that_is_not_finite_is_not_skipped():
    weight, gradient = torch.ones(2, 2, requires_grad=True), torch.zeros(4, 2)
    gradient[1, 0] = torch.nan
    sparse._SkippingLinear.apply(torch.ones(4, 2), weight, None).backward(gradient)
    assert weight.grad.isnan().any()
