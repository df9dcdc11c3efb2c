"""Record a backbone's forward and backward pass as CUDA graphs, each of which then takes a single launch."""

import gc
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor

from .. import kernels
from .segments import Unsplittable

_HEADROOM = 4  # graphs keep their memory, so it must fit this often into what is free, as must a new pass


class CudaGraphs:
    """All that replaying needs of CUDA. The graphs share their memory, so one pass must end before the next begins."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._stream = torch.cuda.Stream(device)
        self._pool = torch.cuda.graph_pool_handle()
        self.kept_bytes = 0  # in the pool, which nothing else can use. It grows whenever a new shape does not fit.

    @contextmanager
    def warming_up(self, *, may_wait: bool) -> Iterator[None]:
        """Unless it `may_wait` for the device, code that does so raises. In a capture, that would do lasting harm."""
        current, mode = torch.cuda.current_stream(self._device), torch.cuda.get_sync_debug_mode()
        self._stream.wait_stream(current)
        try:
            with warnings.catch_warnings(action="ignore", category=UserWarning):  # "is a prototype feature"
                torch.cuda.set_sync_debug_mode(mode if may_wait else "error")
            with torch.cuda.stream(self._stream):
                yield
        finally:
            torch.cuda.set_sync_debug_mode(mode)
            current.wait_stream(self._stream)

    def free_bytes(self) -> int:
        """With what is idle in the pool."""
        cached = torch.cuda.memory_reserved(self._device) - torch.cuda.memory_allocated(self._device)
        return torch.cuda.mem_get_info(self._device)[0] + cached

    def capture[Result](self, run: Callable[[], Result]) -> tuple[Callable[[], None], Result]:
        """A function that repeats what `run` launches, on the same memory, and what `run` returned."""
        graph = torch.cuda.CUDAGraph()
        with ExitStack() as undo:
            if gc.isenabled():  # to collect an old graph would spoil the capture
                gc.disable()
                undo.callback(gc.enable)
            undo.enter_context(torch.cuda.stream(torch.cuda.current_stream()))  # a failed capture leaves its own set
            # Other threads, such as NCCL's watchdog, go on using CUDA meanwhile.
            with torch.cuda.graph(graph, self._pool, self._stream, capture_error_mode="thread_local"):
                reserved = torch.cuda.memory_reserved(self._device)
                result = run()
                self.kept_bytes += torch.cuda.memory_reserved(self._device) - reserved
        return graph.replay, result


class RecordedPass:
    """A pass for inputs of one shape.

    Args:
        forward: From the `inputs` to the output.
        backward: Takes that output, its gradient and the slots' ends, and adds to the store. Returns the parameters
            that it reached.
        spare_bytes: Free memory that is yet to be taken by others.
    """

    def __init__(
        self,
        graphs: CudaGraphs,
        forward: Callable[..., Tensor],
        backward: Callable[[Tensor, Tensor, Tensor], set[Tensor]],
        inputs: Sequence[Tensor],
        slots: int,
        spare_bytes: int,
    ) -> None:
        device = inputs[0].device
        self._inputs = [tensor.clone() for tensor in inputs]
        self._ends = torch.ones(slots, dtype=torch.int32, device=device)
        # These passes leave no trace: they add gradients of zero, and their dropout is drawn again.
        with kernels.keeping_random_state(device):
            for may_wait in (True, False):  # the first may compile, and tune kernels
                free = graphs.free_bytes()
                if _HEADROOM * graphs.kept_bytes > free - spare_bytes:
                    raise Unsplittable("too little memory is free")
                with graphs.warming_up(may_wait=may_wait):
                    output = forward(*self._inputs)
                    held = free - graphs.free_bytes()
                    backward(output, torch.zeros_like(output), self._ends)
                del output
                if _HEADROOM * held > free - spare_bytes:
                    raise Unsplittable("too little memory is free")
            self._forward, (output, self._gradient) = graphs.capture(lambda: _with_gradient(forward(*self._inputs)))
            self._backward, self.reached = graphs.capture(lambda: backward(output, self._gradient, self._ends))
        self._output = output.detach()  # which lets other graphs use the activations' memory

    def forward(self, inputs: Sequence[Tensor]) -> Tensor:
        for own, given in zip(self._inputs, inputs, strict=True):
            own.copy_(given)
        self._forward()
        return self._output.detach()

    def backward(self, gradient: Tensor, ends: Tensor) -> None:
        self._gradient.copy_(gradient)
        self._ends.copy_(ends)
        self._backward()


def _with_gradient(output: Tensor) -> tuple[Tensor, Tensor]:
    """Within a capture, so that its memory counts as the graphs'."""
    return output, torch.zeros_like(output)


class Replay(torch.autograd.Function):
    """Stands for a whole recorded pass in autograd's graph."""

    @staticmethod
    def forward(ctx: Any, anchor: Tensor, forward: Callable[[], Tensor], backward: Callable[[Tensor], None]) -> Tensor:
        ctx.replay_backward = backward
        return forward()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[None, None, None]:
        ctx.replay_backward(gradient)
        return None, None, None
