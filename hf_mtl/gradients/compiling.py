"""Let `torch.compile` trace layers whose output gradients the engine takes, by hiding the engine in an operator."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import Tensor
lazy from torch._functorch import config as autograd_config
lazy from torch._inductor import list_mode_options

_HANDLES: WeakValueDictionary[int, Handle] = WeakValueDictionary()


class Handle:
    """Names a function by a tensor, since an operator takes no functions."""

    def __init__(self, receive: Callable[[Tensor, Tensor], None]) -> None:
        self.receive = receive
        self.number = torch.tensor(id(self))
        _HANDLES[id(self)] = self


@torch.library.custom_op("hf_mtl::receive", mutates_args=())
def _receive(handle: Tensor, inputs: Tensor, gradient: Tensor) -> Tensor:
    """The result counts as a gradient, or the compiler would drop the call. Its value means nothing."""
    # Autograd is off within an operator, but the rules of some layers need it.
    autograd = torch._C._SetExcludeDispatchKeyGuard(torch._C.DispatchKey.AutogradFunctionality, False)  # type: ignore[attr-defined]
    with autograd, torch.autocast(gradient.device.type, enabled=False):
        _HANDLES[int(handle)].receive(inputs, gradient)
    return gradient.new_empty((), dtype=torch.float32)


_receive.register_fake(lambda handle, inputs, gradient: gradient.new_empty((), dtype=torch.float32))


class CaptureBackward(torch.autograd.Function):
    """Passes a layer's output through, and in backward hands its input and output gradient to the `handle`."""

    @staticmethod
    def forward(ctx: Any, output: Tensor, inputs: Tensor, anchor: Tensor, handle: Tensor) -> Tensor:
        ctx.save_for_backward(handle, inputs)
        return output.clone()  # which the compiler leaves out

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, Tensor, None]:
        return gradient, None, _receive(*ctx.saved_tensors, gradient), None


def compiled(function: Callable[..., Tensor], options: Mapping[str, Any]) -> Callable[..., Tensor]:
    """One program for all shapes, to run under `keeping_activations`. `options` are accelerate's."""
    backend, settings = options["backend"], options.get("options")
    if backend == "inductor":
        settings = list_mode_options(options.get("mode") or "default") | (settings or {})
        # The engine records graphs itself. With torch's own dropout, the probe can compare passes in training mode.
        settings |= {"triton.cudagraphs": False, "fallback_random": True}
    whole = bool(options.get("fullgraph"))
    return torch.compile(function, backend=backend, options=settings, dynamic=True, fullgraph=whole)


@contextmanager
def keeping_activations() -> Iterator[None]:
    """A compiled backward pass would overwrite them, but tasks that share rows need them again."""
    # The setting holds for this thread alone, so the backward pass must stay in it.
    with autograd_config.patch(donated_buffer=False), torch.autograd.set_multithreading_enabled(False):
        yield
