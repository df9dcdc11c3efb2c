"""A device that computes on the CPU, but keeps a GPU's rules: its tensors mix with no others, and are no arrays.

It finds a tensor that was left on the wrong device. It says nothing of CUDA's kernels, rounding or speed. `install`
changes torch for the rest of the process.
"""

import os
from contextlib import nullcontext

import torch
from torch._C import DispatchKey, DispatchKeySet
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.backend_registration import _DummyBackendModule, _setup_privateuseone_for_python_backend

NAME = "standin"
aten = torch.ops.aten
_CPU = DispatchKeySet(DispatchKey.CPU)
_COPIES = (aten.copy_, aten._to_copy)
_INDEXING = (aten.index, aten.index_put_, aten._index_put_impl_)  # which take indices from the CPU
_libraries = []


class _Backend(_DummyBackendModule):
    def get_rng_state(self, device=None):
        return torch.get_rng_state()

    def set_rng_state(self, state, device=None):
        torch.set_rng_state(state)

    def device(self, index):
        return nullcontext()

    def get_amp_supported_dtype(self):  # asked for even to switch autocast off
        return [torch.float16, torch.bfloat16]


def _alias(tensor, device, into=None):
    """The same memory, as a tensor of that device."""
    tensor = torch.zeros(tensor.shape, dtype=tensor.dtype) if tensor._is_zerotensor() else tensor  # it has no memory
    memory = tensor.untyped_storage()
    storage = torch._C._construct_storage_from_data_pointer(memory.data_ptr(), torch.device(device), memory.nbytes())
    storage.owner = memory
    if device == "cpu":
        into = torch.empty(0, dtype=tensor.dtype)
    elif into is None:
        into = torch._C._acc.create_empty_tensor((0,), tensor.dtype)
    place = storage, tensor.storage_offset(), tensor.size(), tensor.stride()
    return aten.set_.source_Storage_storage_offset.redispatch(_CPU, into, *place)


def _run(operation, *args, **kwargs):
    if operation.is_view or operation.overloadpacket is aten.set_:
        return operation.redispatch(_CPU, *args, **kwargs)
    given = args[:1] + args[2:] if operation.overloadpacket in _INDEXING else (args, kwargs)
    strays = [own for own in tree_leaves(given) if isinstance(own, torch.Tensor) and own.is_cpu and own.ndim]
    writes_to_cpu = operation._schema.is_mutable and isinstance(args[0], torch.Tensor) and args[0].is_cpu
    if (strays or writes_to_cpu) and operation.overloadpacket not in _COPIES:
        raise RuntimeError(f"Expected all tensors of {operation} to be on the same device")
    originals = {}

    def on_cpu(tensor):
        if tensor.is_cpu:
            twin = tensor
        else:  # an empty one may be an output that is about to be resized
            twin = _alias(tensor, "cpu") if tensor.numel() else torch.empty(tensor.shape, dtype=tensor.dtype)
        originals[twin] = tensor
        return twin

    def on_device(tensor):
        original = originals.get(tensor)
        if original is not None and (original.is_cpu or original.shape == tensor.shape):
            return original
        return _alias(tensor, f"{NAME}:0", original)

    args, kwargs = tree_map_only(torch.Tensor, on_cpu, (args, kwargs))
    result = operation(*args, **kwargs | ({"device": torch.device("cpu")} if "device" in kwargs else {}))
    return tree_map_only(torch.Tensor, on_device, result)


def install():
    _setup_privateuseone_for_python_backend(NAME, _Backend())
    os.environ["ACCELERATE_TORCH_DEVICE"] = f"{NAME}:0"
    torch.accelerator.empty_cache = lambda: None  # it has no allocator
    torch.__future__.set_swap_module_params_on_conversion(True)  # or, unlike with a GPU, `to` would untie weights
    everything, copying = torch.library.Library("_", "IMPL"), torch.library.Library("aten", "IMPL")
    everything.fallback(_run, "PrivateUse1")
    copying.impl("copy_", lambda *args, **kwargs: _run(aten.copy_.default, *args, **kwargs), "PrivateUse1")
    _libraries.extend([everything, copying])
