"""Tensors that FSDP has cut into one shard for each rank. An ordinary tensor is its own only shard."""

from typing import Any

from torch import Tensor, distributed, nn
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor, distribute_tensor


def is_sharded(tensor: Tensor) -> bool:
    return isinstance(tensor, DTensor)


def local(tensor: Tensor) -> Tensor:
    """This rank's shard, sharing its memory."""
    tensor = tensor.detach()
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


def full_tensor(tensor: Tensor) -> Tensor:
    """All shards joined. Every rank must call this."""
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def sharded_like(tensor: Tensor, model: Tensor) -> Tensor:
    """Rank 0's whole `tensor`, cut as `model` is. Every rank must call this."""
    if isinstance(model, DTensor) and tensor.shape == model.shape:
        return distribute_tensor(tensor.to(model.device), model.device_mesh, model.placements)
    return tensor


def from_local(shard: Tensor, model: Tensor) -> Tensor:
    """The tensor of which `shard` is this rank's part, cut as `model` is."""
    if isinstance(model, DTensor):
        return DTensor.from_local(shard, model.device_mesh, model.placements, shape=model.shape, stride=model.stride())
    return shard


def reshard(model: nn.Module) -> None:
    """After a forward without a backward, FSDP's root still holds whole parameters in place of its shards."""
    if distributed.is_initialized():
        for module in model.modules():
            if isinstance(module, FSDPModule):
                module.reshard()


def stock_class(model: nn.Module) -> Any:
    """The model's class from before FSDP gave it another."""
    return next(cls for cls in type(model).__mro__ if not issubclass(cls, FSDPModule))
