"""Count the bytes that a step exchanges between two processes, and time one process against two.

`bytes` wraps the collectives and adds up what each rank must send under ring algorithms: twice the buffer for an
all-reduce and once for an all-to-all or an all-gather, each times (ranks - 1)/ranks. `time` keeps the global batch
fixed, with one thread in each process.
"""

import argparse
import json
import logging
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from statistics import median
from typing import Any

import transformers
from torch import distributed
from torch.distributed import distributed_c10d
from transformers import PrinterCallback, TrainerCallback

from . import measuring, ranks
from .contenders import build
from .workload import Workload, real_tasks

# The size of the whole buffer, from a collective's arguments, times how often it goes round the ring.
_ROUNDS: dict[str, Callable[..., int]] = {
    "all_reduce": lambda tensor, *_, **__: 2 * tensor.nbytes,
    "all_to_all_single": lambda output, *_, **__: output.nbytes,
    "all_gather": lambda outputs, *_, **__: sum(output.nbytes for output in outputs),
    "broadcast": lambda tensor, *_, **__: tensor.nbytes,
}
_WARM_UP = 2


class _Meter(TrainerCallback):
    """Reads the clock and the count of bytes after each step."""

    def __init__(self) -> None:
        self.bytes = 0
        self.readings: list[tuple[float, int]] = []
        for name, size in _ROUNDS.items():
            counted = self._counted(getattr(distributed, name), size)
            for module in (distributed, distributed_c10d):  # collectives of objects call the latter's
                setattr(module, name, counted)

    def _counted(self, collective: Callable[..., Any], size: Callable[..., int]) -> Callable[..., Any]:
        def counted(*args: Any, **kwargs: Any) -> Any:
            self.bytes += size(*args, **kwargs)
            return collective(*args, **kwargs)

        return counted

    def on_step_end(self, *args: Any, **kwargs: Any) -> None:
        self.readings.append((time.perf_counter(), self.bytes))


def _train(method: str, workload: Workload, folder: str) -> None:
    logging.disable(logging.WARNING)
    transformers.logging.disable_progress_bar()
    trainer, meter = build(method, workload, workload.arguments(folder)), _Meter()
    trainer.remove_callback(PrinterCallback)
    trainer.add_callback(meter)
    trainer.train()
    steps = list(zip(meter.readings[_WARM_UP - 1 :], meter.readings[_WARM_UP:], strict=False))
    size = trainer.args.world_size
    sent = (size - 1) / size
    figures = {
        "seconds": median(after[0] - before[0] for before, after in steps),
        "bytes": sent * max(after[1] - before[1] for before, after in steps),
        "plain_bytes": sent * 2 * sum(p.nbytes for p in trainer.model.parameters() if p.requires_grad),
    }
    if trainer.is_world_process_zero():
        Path(folder, "figures.json").write_text(json.dumps(figures))


def measure(method: str, workload: Workload, processes: int) -> dict[str, float]:
    """A step's median `seconds`, the most `bytes` that a rank sent in one, and a plain all-reduce's `plain_bytes`."""
    with tempfile.TemporaryDirectory() as folder:
        ranks.launch(processes, _train, method, workload, folder)
        return json.loads(Path(folder, "figures.json").read_bytes())


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=("bytes", "time"))
    parser.add_argument("--model", default="sentence-transformers/all-MiniLM-L6-v2")
    parser.add_argument("--tasks", type=int, nargs="+", default=[2, 4, 8])
    parser.add_argument("--methods", nargs="+", default=["sum", "projection"])
    parser.add_argument("--batch_size", type=int, default=16, help="a task's rows in a step, over both processes")
    args = parser.parse_args(argv)
    steps = _WARM_UP + (1 if args.what == "bytes" else 3)
    columns = {
        "bytes": ["MB sent", "plain all-reduce, MB", "ratio", "bound"],
        "time": ["1 process, ms", "2 processes, ms", "speed-up"],
    }[args.what]
    print(f"{measuring.machine()}\n\n| tasks | method | {' | '.join(columns)} |\n{'|---' * (2 + len(columns))}|")
    for count in args.tasks:
        tasks = real_tasks("short", count, steps * args.batch_size)
        for method in args.methods:
            two = measure(method, Workload(args.model, tasks, steps, args.batch_size // 2, 128), 2)
            if args.what == "bytes":
                sent, plain, bound = two["bytes"], two["plain_bytes"], 1 if method == "sum" else (count + 1) / 2
                cells = f"{sent / 1e6:.1f} | {plain / 1e6:.1f} | {sent / plain:.2f} | {bound:g}"
            else:
                one = measure(method, Workload(args.model, tasks, steps, args.batch_size, 128), 1)["seconds"]
                cells = f"{one * 1e3:.0f} | {two['seconds'] * 1e3:.0f} | {one / two['seconds']:.2f}"
            print(f"| {count} | `{method}` | {cells} |", flush=True)


if __name__ == "__main__":
    main()
