import torch

from benchmarks.rate import ProductCounter
from hf_mtl import kernels


def test_a_linear_layer_costs_three_products_with_its_gradients():
    inputs, layer = torch.ones(5, 7, requires_grad=True), torch.nn.Linear(7, 3)
    with ProductCounter() as counter:
        layer(inputs).sum().backward()
    assert counter.operations == 3 * 2 * 5 * 7 * 3


def test_our_own_kernels_are_counted():
    tokens, weight = torch.ones(67, 300), torch.ones(300, 300)
    with ProductCounter() as counter:
        kernels.linear(tokens[3:], weight)
        kernels.add_product(weight, tokens, tokens, fresh=False)
    assert counter.operations == 2 * (64 + 67) * 300 * 300
