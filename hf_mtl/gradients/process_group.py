"""The processes that train together. With one process, every exchange does nothing."""

from typing import Any

import torch
from torch import Tensor, distributed


class ProcessGroup:
    def __init__(self, size: int = 1, rank: int = 0, device: torch.device | None = None) -> None:
        self.size = size
        self.rank = rank
        self.device = device or torch.device("cpu")

    def sum(self, values: Tensor) -> Tensor:
        """The sum over ranks, on the device that `values` came from."""
        return self._all_reduce(values, "SUM")

    def any(self, flags: Tensor) -> Tensor:
        """Which of the flags are set on some rank."""
        return self._all_reduce(flags.to(torch.uint8), "MAX").bool()

    def _all_reduce(self, values: Tensor, operation: str) -> Tensor:
        if self.size == 1:
            return values
        reduced = values.to(self.device, copy=True)
        distributed.all_reduce(reduced, getattr(distributed.ReduceOp, operation))
        return reduced.to(values.device)

    def share(self, length: int) -> slice:
        """This rank's part of a vector whose length the number of ranks divides."""
        return slice(length // self.size * self.rank, length // self.size * (self.rank + 1))

    def reduce_scatter(self, vector: Tensor) -> None:
        """Leave the sum over ranks in this rank's `share` of the vector."""
        if self.size > 1 and len(vector):
            # Gloo's own reduce-scatter is an all-reduce underneath, which moves twice as much.
            received = torch.empty_like(vector)
            distributed.all_to_all_single(received, vector)
            torch.sum(received.view(self.size, -1), 0, out=vector[self.share(len(vector))])

    def all_gather(self, vector: Tensor) -> None:
        """Fill in the other ranks' shares of the vector."""
        if self.size > 1 and len(vector):
            distributed.all_gather(list(vector.chunk(self.size)), vector[self.share(len(vector))].clone())

    def gather(self, item: Any) -> list[Any]:
        """Every rank's `item`, in rank order."""
        if self.size == 1:
            return [item]
        items = [None] * self.size
        distributed.all_gather_object(items, item)
        return items

    def broadcast[T](self, item: T) -> T:
        """The first rank's `item`."""
        return self.gather(item if self.rank == 0 else None)[0]

    def barrier(self) -> None:
        if self.size > 1:
            distributed.barrier()
