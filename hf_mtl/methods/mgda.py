"""The shortest convex combination of the primary gradients, along which no auxiliary loss may rise."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from .base import GradientMethod, StepTasks
from .checks import require_peers, require_unit_weights
from .solver import minimise_nonnegative


@dataclass
class MGDA(GradientMethod):
    shared_encoder: bool = False

    name = "mgda"
    citation = "Sener and Koltun (2018); Su Jianlin (2022), Multi-Task Learning Ramblings II and III"
    uses_roles = True
    compares_peers = True

    def check(self, tasks: StepTasks) -> None:
        require_peers(self.name, tasks)
        require_unit_weights(self.name, tasks)

    def weigh(self, gram: Tensor, tasks: StepTasks) -> Tensor:
        """Repeated draws are ignored: reweighting the answer would forfeit common descent."""
        if not any(tasks.primary):
            return torch.zeros(len(tasks.names), dtype=torch.float64)
        products, primary = gram.numpy(), np.array(tasks.primary, dtype=float)
        # One more coordinate on the primaries turns "coefficients sum to 1" into a least-squares term. Any size gives
        # the same answer; that of the shortest gradient keeps the problem well conditioned.
        size = min((square for square in products.diagonal() * primary if square > 0), default=1.0)
        z = minimise_nonnegative(products / size + np.outer(primary, primary), primary)
        return torch.from_numpy(z / (z @ primary))
