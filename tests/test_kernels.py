import pytest
import torch

from hf_mtl import kernels


@pytest.mark.parametrize("probability", [0.1, 0.5, 0.9])
def test_dropout_drops_its_share_independently_and_keeps_the_mean(probability):
    torch.manual_seed(0)
    output = kernels.dropout(torch.ones(100_001, 4), probability)
    dropped = (output == 0).float()
    assert dropped.mean(0).tolist() == pytest.approx([probability] * 4, abs=0.005)
    assert (dropped.T.corrcoef() - torch.eye(4)).abs().max() < 0.02
    assert output.mean().item() == pytest.approx(1, abs=0.02)


@pytest.mark.parametrize("tokens", [1, 64, 150, 2100])
def test_add_product_overwrites_or_adds(tokens):
    left, right = torch.randn(tokens, 300), torch.randn(tokens, 260)
    total = torch.full((300, 260), torch.nan)
    kernels.add_product(total, left, right, fresh=True)
    kernels.add_product(total, left, right, fresh=False)
    assert torch.allclose(total, 2 * left.T @ right, atol=1e-4 * tokens**0.5)
