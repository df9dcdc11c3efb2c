"""The processes that train together. With one process, every exchange does nothing."""

from typing import Any

import torch
from torch import Tensor, distributed


class Team:
    def __init__(self, size: int = 1, rank: int = 0, device: torch.device | None = None) -> None:
        self.size = size
        self.rank = rank
        self.device = device or torch.device("cpu")

    def total(self, values: Tensor) -> Tensor:
        """The sum over ranks, on the device that `values` came from."""
        if self.size == 1:
            return values
        summed = values.to(self.device, copy=True)
        distributed.all_reduce(summed)
        return summed.to(values.device)

    def gather(self, item: Any) -> list[Any]:
        """Every rank's `item`, in rank order."""
        if self.size == 1:
            return [item]
        items = [None] * self.size
        distributed.all_gather_object(items, item)
        return items
