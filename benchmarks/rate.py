"""How close a step comes to the device's best rate for matrix products."""

import math
import tempfile
import timeit
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import PrinterCallback, TrainerCallback

from . import tables
from .contenders import build
from .device import DEVICE, ON_CPU, by_device, now
from .settings import Settings
from .timing import compare
from .turns import isolated
from .workload import Workload, real_tasks

_SHAPES = ((2048, 2048, 2048), (4096, 1024, 1024), (4096, 384, 1536))  # rows, inputs and outputs
# The place of each product's left factor among its arguments.
_LEFT_FACTOR = {"mm": 0, "bmm": 0, "mv": 0, "_linear_pointwise": 0, "addmm": 1, "baddbmm": 1, "addmv": 1}


class ProductCounter(TorchDispatchMode):
    """Counts the operations of the matrix products that really run, except inside fused attention."""

    operations = 0

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **(kwargs or {}))
        place = _LEFT_FACTOR.get(function.overloadpacket.__name__.removesuffix("_"))
        if place is not None:
            self.operations += 2 * result.numel() * args[place].shape[-1]
        return result


class _Tally(TrainerCallback):
    def __init__(self, counter: ProductCounter) -> None:
        self.counter = counter
        self.steps: list[int] = []

    def on_step_begin(self, *args: Any, **kwargs: Any) -> None:
        self.counter.operations = 0

    def on_step_end(self, *args: Any, **kwargs: Any) -> None:
        self.steps.append(self.counter.operations)


def step_operations(name: str, workload: Workload) -> list[int]:
    """Counting slows a run down, so this is not the one that is timed."""
    with tempfile.TemporaryDirectory() as folder:
        trainer, tally = build(name, workload, workload.arguments(folder)), _Tally(ProductCounter())
        trainer.remove_callback(PrinterCallback)
        trainer.add_callback(tally)
        with tally.counter:
            trainer.train()
    return tally.steps


def best_rates(shapes: tuple[tuple[int, int, int], ...]) -> dict[str, float]:
    """Operations a second of each library, at its best shape."""
    products = {"MKL" if torch.backends.mkl.is_available() else "BLAS": torch.nn.functional.linear}
    if not ON_CPU:
        products = {"cuBLAS": torch.nn.functional.linear}
    elif torch.backends.mkldnn.is_available():
        products["oneDNN"] = lambda *factors: torch.ops.mkldnn._linear_pointwise(*factors, None, "none", [], "")

    def rate(product: Any, rows: int, inputs: int, outputs: int) -> float:
        dtype = by_device(cpu=torch.float32, gpu=torch.bfloat16)
        once = partial(product, *(torch.randn(size, inputs, dtype=dtype, device=DEVICE) for size in (rows, outputs)))
        return 2 * rows * inputs * outputs / min(timeit.repeat(once, timer=now, number=1, repeat=8))

    return {name: max(rate(product, *shape) for shape in shapes) for name, product in products.items()}


def section(settings: Settings) -> Iterator[str]:
    schedule = settings.schedule(2, 3, seconds=math.inf)
    tasks = real_tasks("mixed", 4, schedule.steps * settings.batch_size)
    workload = Workload(settings.encoder, tasks, schedule.steps, settings.batch_size, settings.max_length)
    libraries = isolated(partial(best_rates, ((64, 64, 64),) if settings.smoke else _SHAPES))
    [timing] = compare(build, ["projection"], workload, schedule, settings.rounds).values()
    operations = sum(isolated(partial(step_operations, "projection", workload))[schedule.warmup :]) / schedule.timed
    rates = {f"large products, {name}": rate for name, rate in libraries.items()}
    rates[f"a whole `projection` step: {operations / 1e9:.1f} GFLOP in {timing.mean:.2f} s"] = operations / timing.mean
    rows = ([name, f"{rate / 1e9:.0f}", f"{rate / max(libraries.values()):.0%}"] for name, rate in rates.items())
    table = tables.markdown(["work", "GFLOP/s", "share of the best"], rows)
    yield f"{tables.heading('4 tasks, mixed lengths', workload, schedule)}\n\n{table}"
