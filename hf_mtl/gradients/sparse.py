"""Plain autograd that leaves out the embedding rows that a batch has not looked up."""

from collections import Counter

from torch import nn

from .engine import Forward, LoopEngine
from .store import GradientStore


class SparseEngine(LoopEngine):
    """For any model, and losses that may couple rows. A table that is also used in another way stays exact."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__(model)
        holders = Counter(id(p) for module in model.modules() for p in module.parameters(recurse=False))
        self._embeddings = [
            layer
            for layer in model.modules()
            if type(layer) is nn.Embedding
            and holders[id(layer.weight)] == 1
            and layer.weight.requires_grad
            and not (layer.sparse or layer.scale_grad_by_freq)
        ]
        self.tables = [layer.weight for layer in self._embeddings]  # type: ignore[misc]

    def backward(self, forward: Forward, store: GradientStore) -> None:
        for layer in self._embeddings:
            layer.sparse = True
        try:
            super().backward(forward, store)
        finally:
            for layer in self._embeddings:
                layer.sparse = False

    def _collect(self, store: GradientStore, slot: int) -> None:
        for parameter in self.parameters:
            if parameter.grad is not None and parameter.grad.is_sparse:
                store.add_rows(slot, parameter, parameter.grad._indices()[0], parameter.grad._values())
                parameter.grad = None
        super()._collect(store, slot)
