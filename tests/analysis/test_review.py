import pytest
import torch
from torch.nn.functional import normalize

from hf_mtl.analysis.review import covering_order


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("trusted", [0, 4])
def test_each_next_row_is_the_one_that_trying_them_all_finds(seed, trusted):
    torch.manual_seed(seed)
    vectors, chosen = normalize(torch.randn(40 + trusted, 5).double(), dim=1).split([40, trusted])
    order = covering_order(vectors, chosen)
    assert sorted(order) == [*range(40)]
    for row in order[:12]:
        covered = [(vectors @ torch.cat([chosen, one[None]]).T).amax(1).sum() for one in vectors]
        assert covered[row] == pytest.approx(max(covered))
        chosen = torch.cat([chosen, vectors[[row]]])
