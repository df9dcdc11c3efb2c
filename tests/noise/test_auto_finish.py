import numpy as np
import pytest
import torch

from hf_mtl.noise import Labels, NoiseContext
from hf_mtl.noise.auto import Auto


@pytest.mark.parametrize(
    ("trusted", "repeats", "weight"),
    [
        ([1, 1, 1, 0], [0, 1, 2, 3], 0.75),  # suspects that were wrong
        ([0, 0, 0, 0], [0, 1, 2, 3], 0.2),  # suspects that were right
        ([1, 1, 1, 0], [-1] * 4, 0.2),  # other rows
    ],
)
def test_the_finish_counts_more_when_checking_overturned_most_labels(trusted, repeats, weight):
    rows = np.arange(8)
    labels = Labels(
        torch.zeros(4).long(), torch.tensor(trusted), rows * 0 + 1, rows[:4], rows[4:], np.array(repeats), 2
    )
    context = NoiseContext(labels, None, {"noise_rate": torch.tensor(0.1)})
    assert Auto().finish_weight(context) == pytest.approx(weight)
