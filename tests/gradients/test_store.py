"""The store and the layers' rules on a few numbers, against autograd."""

import pytest
import torch
from torch import nn

from hf_mtl.gradients.parameters import ParameterTable
from hf_mtl.gradients.rules import rule_for
from hf_mtl.gradients.store import GradientStore


def test_a_slot_holds_nothing_of_the_step_before():
    first, second = nn.Parameter(torch.zeros(2)), nn.Parameter(torch.zeros(3))
    store = GradientStore(ParameterTable([first, second], {}))
    for reached in ([(first, second), (first, second)], [(first,), (second,)]):
        store.begin(2)
        for slot, parameters in enumerate(reached):
            for parameter in parameters:
                store.add(slot, parameter, torch.ones_like(parameter))
        store.finish()
    assert store.gram().tolist() == [[2, 0], [0, 3]]


@pytest.mark.parametrize("max_norm", [0.1, 100.0])
def test_an_embeddings_clipped_gradient_is_autograds(max_norm):
    torch.manual_seed(0)
    layer, ids, gradient = nn.Embedding(5, 3, padding_idx=1), torch.tensor([3, 1, 0, 3]), torch.randn(4, 3)
    layer(ids).backward(gradient)
    norm, expected = nn.utils.clip_grad_norm_(layer.weight, max_norm), layer.weight.grad.clone()

    store = GradientStore(ParameterTable([layer.weight], {}), [layer.weight])
    store.begin(1)
    rule_for(layer).accumulate(store, [(0, 0, len(ids))], ids, gradient)
    store.finish()
    store.assign_only_slot()
    torch.testing.assert_close((store.clip(max_norm), layer.weight.grad), (norm, expected))
