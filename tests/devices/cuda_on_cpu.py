"""What the static step needs of CUDA, imitated on the CPU. It checks how they are used, and says nothing of CUDA."""

from contextlib import contextmanager, nullcontext
from functools import cache

import torch
from torch.nn import functional
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from hf_mtl.gradients.static import Speedups

aten = torch.ops.aten
EVERYTHING = Speedups(flash_attention=True, grouped_mm=True, graphs=True)


class Calls(TorchDispatchMode):
    """Every operator that runs, with its arguments and result."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        result = operation(*args, **kwargs or {})
        self.calls.append((operation, args, kwargs or {}, result))
        return result

    @property
    def reads(self):
        """Those after which the host knows something of a tensor's values."""
        tags = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}

        def by_numbers(operation, args):  # unlike indexing by a mask
            return operation is aten.index.Tensor and all(i is None or i.dtype != torch.bool for i in args[1])

        return [op for op, args, *_ in self.calls if tags & set(op.tags) and not by_numbers(op, args)]


class Graphs:
    """Like a CUDA graph, a replay runs no Python of the model's, and reads and writes the memory of the capture."""

    replays, launches = 0, ()  # how often graphs were replayed, and each graph's number of operators

    def __init__(self, device):
        self.kept_bytes = 0

    def free_bytes(self):
        return 2**40

    @contextmanager
    def warming_up(self, *, may_wait):
        with nullcontext() if may_wait else Calls() as seen:
            yield
        if seen and seen.reads:
            raise RuntimeError(f"called a synchronizing operation: {seen.reads[0]}")

    def capture(self, run):
        with Calls() as seen:
            result = run()
        launches = [call for call in seen.calls if not call[0].is_view]
        Graphs.launches += (len(launches),)
        self.kept_bytes += 2**20

        def replay():
            Graphs.replays += 1
            with torch.no_grad(), torch.autocast("cpu", enabled=False), torch._C._DisableTorchDispatch():
                for operation, args, kwargs, result in launches:
                    again = operation(*args, **kwargs)
                    for old, new in zip(tree_leaves(result), tree_leaves(again), strict=True):
                        if isinstance(old, torch.Tensor) and old.data_ptr() != new.data_ptr():
                            old.data.copy_(new)

        return replay, result


def _attention(query, key, value, boundaries, longest, dropout, causal, seed, scale, left, right):
    """Sequence by sequence, as the kernel's documentation has it."""
    assert boundaries.dtype == torch.int32 and boundaries.diff().max() <= longest
    generator, outputs = torch.Generator().manual_seed(int(seed)), []
    for start, stop in zip(boundaries.tolist(), boundaries[1:].tolist(), strict=False):
        q, k, v = (states[start:stop].transpose(0, 1).float() for states in (query, key, value))
        k, v = (states.repeat_interleave(len(q) // len(k), 0) for states in (k, v))
        later = torch.arange(stop - start) - torch.arange(stop - start)[:, None]
        hidden = (later > 0) & causal
        if left is not None:
            hidden |= (later < -left) | (later > right)
        weights = (q @ k.mT * scale).masked_fill(hidden, -torch.inf).softmax(-1)
        weights = weights * (torch.rand(weights.shape, generator=generator) >= dropout) / (1 - dropout)
        outputs.append((weights @ v).transpose(0, 1))
    output = torch.cat(outputs).to(query.dtype)
    return functional.pad(output, (0, 0, 0, 0, 0, len(query) - len(output)), value=torch.nan)  # never written


def _flash_forward(query, key, value, boundaries, _, longest, __, dropout, causal, ___, **options):
    seed = torch.randint(2**31, ()) if dropout else torch.tensor(0)
    window = options.get("window_size_left"), options.get("window_size_right")
    output = _attention(query, key, value, boundaries, longest, dropout, causal, seed, options["scale"], *window)
    return output, torch.empty(0), seed, torch.empty(0), torch.empty(0)


def _flash_backward(gradient, query, key, value, _, __, boundaries, ___, longest, *others, **options):
    _, dropout, causal, seed, _ = others
    window = options.get("window_size_left"), options.get("window_size_right")
    with torch.enable_grad(), torch._C._SetExcludeDispatchKeyGuard(torch._C.DispatchKey.AutogradFunctionality, False):
        states = [own.detach().requires_grad_() for own in (query, key, value)]
        output = _attention(*states, boundaries, longest, dropout, causal, seed, options["scale"], *window)
        return torch.autograd.grad(output, states, gradient)


@cache
def _flash_kernels():
    library = torch.library.Library("aten", "IMPL")
    library.impl("_flash_attention_forward", _flash_forward, "CPU")
    library.impl("_flash_attention_backward", _flash_backward, "CPU")
    return library


def offer(monkeypatch, speedups=EVERYTHING):
    """Trainers on the CPU now find these on their device."""
    _flash_kernels()
    monkeypatch.setattr("hf_mtl.step.speedups.offered", lambda device, dtype: speedups)
    monkeypatch.setattr("hf_mtl.gradients.static.CudaGraphs", Graphs)
    monkeypatch.setattr("hf_mtl.modeling.static._TOKEN_STEP", 64)  # the toys' batches then have several shapes
    monkeypatch.setattr(Graphs, "replays", 0)
