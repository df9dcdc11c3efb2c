"""Faster forms of the operations that dominate a step, above all matrix products and dropout on CPU."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers.activations import NewGELUActivation
from transformers.pytorch_utils import Conv1D

_SMALLEST_PRODUCT = 2**21  # multiplications, below which calling oneDNN costs more than it saves
LARGE_WEIGHT = 2**16  # elements, from which on it also pays for a weight's gradient
_GRADIENT_BLOCK = 64
_LONGEST_RUN = 960  # tokens, whose transposed copy still fits the cache

# On AMD processors torch's default float32 product (MKL) runs at under half of oneDNN's rate.
_HAS_ONEDNN = torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability() == "AVX512"


def to_device(values: np.ndarray | Tensor, device: torch.device) -> Tensor:
    """Without waiting for the device, which on CUDA takes pinned memory."""
    tensor = values if isinstance(values, Tensor) else torch.from_numpy(values)
    return (tensor.pin_memory() if device.type == "cuda" and tensor.is_cpu else tensor).to(device, non_blocking=True)


def to_host(*tensors: Tensor) -> list[Tensor]:
    """In float64, from one transfer: each transfer waits until the device has done all that it was given."""
    joined = torch.cat([tensor.flatten() for tensor in tensors]).cpu().double()
    pieces = joined.split([tensor.numel() for tensor in tensors])
    return [piece.view(tensor.shape) for piece, tensor in zip(pieces, tensors, strict=True)]


def seed(value: int, device: torch.device) -> None:
    """For what runs on that device. `torch.manual_seed` also queues work for absent accelerators, which is slow."""
    if device.type not in ("cpu", "cuda"):
        torch.manual_seed(value)
    torch.default_generator.manual_seed(value)
    if device.type == "cuda":
        torch.cuda.manual_seed(value)


def keeping_random_state(device: torch.device) -> AbstractContextManager[None]:
    return torch.random.fork_rng([device] if device.type == "cuda" else [])


def filler(tokens: int) -> int:
    """How many tokens to add, so that their count is one of few.

    oneDNN compiles a kernel for each shape, which takes about 2 ms and 1 MB, so it is only given such counts.
    """
    return -tokens % (16 if tokens <= 128 else 32 if tokens <= 512 else 64 if tokens <= 1536 else 128)


def _suits_onednn(tensor: Tensor) -> bool:
    return (
        _HAS_ONEDNN
        and not torch.compiler.is_compiling()
        and tensor.is_cpu
        and tensor.dtype == torch.float32
        and bool(torch.backends.mkldnn.enabled)
        and not torch.is_autocast_enabled("cpu")
    )


def _onednn_linear(inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise(inputs, weight, bias, "none", [], "")


class _ConstantLinear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.weight = weight
        return _onednn_linear(inputs, weight, bias)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return _onednn_linear(gradient, ctx.weight.T), None, None

    @staticmethod
    def jvp(ctx: Any, tangent: Tensor, *constants: Any) -> Tensor:
        return _onednn_linear(tangent, ctx.weight)


def linear(inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """As `functional.linear`, for a weight and a bias that take no gradient."""
    tokens = inputs.numel() // weight.shape[1]
    if not _suits_onednn(inputs) or tokens * weight.numel() < _SMALLEST_PRODUCT or filler(tokens):
        return functional.linear(inputs, weight, bias)
    if torch.is_inference_mode_enabled():
        return _onednn_linear(inputs, weight, bias)
    return _ConstantLinear.apply(inputs, weight, bias)


def constant_linear(layer: Any, inputs: Tensor) -> Tensor:
    """`layer(inputs)`, differentiable in the inputs only."""
    return linear(inputs, layer.weight.detach(), None if layer.bias is None else layer.bias.detach())


def constant_conv1d(layer: Conv1D, inputs: Tensor) -> Tensor:
    """The same for GPT-2's linear layer."""
    return linear(inputs, layer.weight.detach().T, layer.bias.detach())


def add_product(total: Tensor, left: Tensor, right: Tensor, *, fresh: bool) -> None:
    """Add `left.T @ right` to `total`, or overwrite it if it is `fresh`."""
    blocked = len(left) - len(left) % _GRADIENT_BLOCK if _suits_onednn(left) and total.numel() >= LARGE_WEIGHT else 0
    if blocked:
        for start in range(0, blocked, _LONGEST_RUN):
            run = slice(start, min(start + _LONGEST_RUN, blocked))
            product = _onednn_linear(left[run].T, right[run].T)
            total.copy_(product) if fresh and not start else total.add_(product)
        if blocked < len(left):
            total.addmm_(left[blocked:].T, right[blocked:])
    elif left.dtype == total.dtype:
        total.addmm_(left.T, right, beta=0 if fresh else 1)
    else:
        total.copy_(left.T @ right) if fresh else total.add_(left.T @ right)


class _SeededByTorch(np.random.bit_generator.ISeedSequence):
    """NumPy draws bits twice as fast, but it is torch's state that checkpointing and resuming restore."""

    def generate_state(self, n_words: int, dtype: Any = np.uint32) -> np.ndarray:
        return torch.empty(n_words, dtype=torch.int64).random_().numpy().astype(dtype)


def dropout(inputs: Tensor, probability: float) -> Tensor:
    """Dropout that on CPU draws 16 bits for each element, rounding the probability to a multiple of 1/65536."""
    dropped = round(probability * 2**16)
    if not inputs.is_cpu or not 0 < dropped < 2**16:
        return functional.dropout(inputs, probability)
    count = inputs.numel()
    words = np.random.SFC64(_SeededByTorch()).random_raw((count + 3) // 4)  # type: ignore[arg-type]
    bits = torch.from_numpy(words.view(np.int16)[:count])
    kept = bits.ge_(dropped - 2**15).to(inputs.dtype).mul_(2**16 / (2**16 - dropped))
    return inputs * kept.view(inputs.shape)


@contextmanager
def replaced_forwards(forwards: Mapping[nn.Module, Callable[..., Any]]) -> Iterator[None]:
    """Give each module another `forward` for a while."""
    previous = {module: vars(module).get("forward") for module in forwards}
    for module, forward in forwards.items():
        vars(module)["forward"] = forward
    try:
        yield
    finally:
        for module, earlier in previous.items():
            if earlier is None:
                del vars(module)["forward"]
            else:
                vars(module)["forward"] = earlier


def _is_trained(layer: nn.Module) -> bool:
    return any(p is not None and p.requires_grad for p in layer._parameters.values())


def faster_forwards(model: nn.Module, *, with_dropout: bool = True) -> dict[nn.Module, Callable[..., Any]]:
    """Replacements for the model's active dropout, GPT-2's activation, and linear layers that need no gradient now."""
    forwards: dict[nn.Module, Callable[..., Any]] = {}
    modules = [model]
    for module in modules:  # `modules()` builds every name, which a single text would notice
        modules += [child for child in module._modules.values() if child is not None]
        if type(module) is nn.Dropout and module.training and with_dropout:
            forwards[module] = partial(dropout, probability=module.p)
        elif type(module) is NewGELUActivation:  # the same formula in one pass, not eight
            forwards[module] = partial(functional.gelu, approximate="tanh")
        elif type(module) in (nn.Linear, Conv1D) and not (torch.is_grad_enabled() and _is_trained(module)):
            forwards[module] = partial(constant_linear if type(module) is nn.Linear else constant_conv1d, module)
    return forwards
