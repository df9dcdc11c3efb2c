"""Time whole optimiser steps through `trainer.train()`, beside the peers, on the same rows.

A contender is a peer, or hf_mtl as METHOD[/SAMPLER][/no-onednn], such as `mgda` or `projection/exp3`. A sampler other
than `all` takes fewer rows in a step. `no-onednn` turns off `torch.backends.mkldnn`, so that our matrix products
come from the same library as the peers'.
"""

import argparse
import sys
import tempfile
import time
from collections.abc import Mapping, Sequence
from statistics import median
from typing import Any, NamedTuple

import transformers
from transformers import PrinterCallback, TrainerCallback

from . import measuring
from .contenders import build
from .peers import PEERS
from .workload import MIXES, Workload, real_tasks

_MIB = 2**20


class Timing(NamedTuple):
    step_seconds: float  # the mean after the warm-up
    train_seconds: float
    peak_bytes: float
    gradient_bytes: float


class _Clock(TrainerCallback):
    """Readings are a whole turn of the loop apart, so fetching and collating rows count."""

    def __init__(self) -> None:
        self.readings: list[float] = []

    def on_step_end(self, *args: Any, **kwargs: Any) -> None:
        self.readings.append(time.perf_counter())

    on_train_begin = on_step_end


def time_training(name: str, workload: Workload, warmup: int) -> Timing:
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    transformers.set_seed(0)
    with tempfile.TemporaryDirectory() as folder:
        trainer, clock = build(name, workload, workload.arguments(folder)), _Clock()
        trainer.remove_callback(PrinterCallback)
        trainer.add_callback(clock)
        start = time.perf_counter()
        trainer.train()
        whole = time.perf_counter() - start
    step = (clock.readings[-1] - clock.readings[warmup]) / (workload.steps - warmup)
    gradient = sum(parameter.nbytes for parameter in trainer.model.parameters() if parameter.requires_grad)
    return Timing(step, whole, measuring.peak_bytes(), gradient)


def compare(names: Sequence[str], workload: Workload, warmup: int, rounds: int) -> dict[str, Timing]:
    """Medians over the rounds. Contenders take turns, so that a slow spell of the machine falls on all."""
    runs: dict[str, list[Timing]] = {name: [] for name in names}
    for number in range(1, rounds + 1):
        for name in names:
            timing = measuring.in_fresh_process(time_training, name, workload, warmup, preload=build.__module__)
            runs[name].append(timing)
            progress = f"{len(workload.tasks)} tasks, round {number}, {name}: {timing.step_seconds * 1000:.0f} ms"
            print(progress, file=sys.stderr)
    return {name: Timing(*map(median, zip(*timings, strict=True))) for name, timings in runs.items()}


def fastest_settings(timings: Mapping[str, Timing]) -> dict[str, Timing]:
    """Each peer only at the best of its settings."""
    best: dict[str, str] = {}
    for name in sorted(timings, key=lambda name: timings[name].step_seconds):
        best.setdefault(name.partition("/")[0] if name in PEERS else name, name)
    return {name: timing for name, timing in timings.items() if name in best.values()}


def table(timings: Mapping[str, Timing], tasks: int) -> str:
    """Our rows also say how many times as fast they are as each peer, and the memory that they should stay within."""
    shown = fastest_settings(timings)
    peers = [name for name in shown if name in PEERS]
    plain = min((timing.peak_bytes for name, timing in timings.items() if name.startswith("stock")), default=None)
    header = [
        "contender",
        "ms/step",
        *(f"speed against {peer}" for peer in peers),
        "train() s",
        "peak MiB",
        "bound MiB",
    ]
    rows = [header, ["---", *["--:"] * (len(header) - 1)]]
    for name, timing in shown.items():
        ours = name not in PEERS
        rows.append(
            [
                f"hf_mtl {name}" if ours else name,
                f"{timing.step_seconds * 1000:.0f}",
                *(f"{shown[peer].step_seconds / timing.step_seconds:.2f}×" if ours else "" for peer in peers),
                f"{timing.train_seconds:.1f}",
                f"{timing.peak_bytes / _MIB:.0f}",
                f"{(plain + tasks * timing.gradient_bytes) / _MIB:.0f}" if ours and plain else "",
            ]
        )
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def _options(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.steps", description=__doc__)
    option = parser.add_argument
    option("--model", default="sentence-transformers/all-MiniLM-L6-v2", help="an encoder's id or folder")
    option("--tasks", type=int, nargs="+", default=[4, 8], help="numbers of tasks, a table for each")
    option("--mix", choices=MIXES, nargs="+", default=["mixed"], help="the lengths of the tasks' rows")
    everyone = ["projection", "sum", "projection/no-onednn", "torchjd", "loop", "stock"]
    option("--contenders", nargs="+", default=everyone, help=f"the peers are {', '.join(PEERS)}")
    option("--tune", action="store_true", help="run each chosen peer at all its settings, and show the fastest")
    option("--steps", type=int, default=2, help="timed steps")
    option("--warmup", type=int, default=1, help="steps before the timed ones")
    option("--rounds", type=int, default=1, help="runs of each contender")
    option("--batch_size", type=int, default=16, help="rows of each task in a step")
    option("--max_length", type=int, default=128)
    options = parser.parse_args(argv)
    if min(*options.tasks, options.steps, options.rounds, options.batch_size) < 1 or options.warmup < 0:
        parser.error("--tasks, --steps, --rounds and --batch_size must be 1 or more, and --warmup 0 or more")
    return options


def main(argv: Sequence[str] | None = None) -> None:
    options = _options(argv)
    settings = [name for name in PEERS if options.tune and name.partition("/")[0] in options.contenders]
    names = list(dict.fromkeys([*options.contenders, *settings]))
    steps = options.warmup + options.steps
    print(measuring.machine())
    print(
        f"\n{options.model}, float32, {options.batch_size} rows a task, at most {options.max_length} tokens. "
        f"Warm-up steps: {options.warmup}, timed steps: {options.steps}, rounds (medians shown): {options.rounds}. "
        "The bound is the stock Trainer's peak plus one gradient for each task."
    )
    for mix in options.mix:
        for count in options.tasks:
            tasks = real_tasks(mix, count, steps * options.batch_size)
            workload = Workload(options.model, tasks, steps, options.batch_size, options.max_length)
            timings = compare(names, workload, options.warmup, options.rounds)
            print(f"\n{count} tasks, {mix} lengths\n\n{table(timings, count)}", flush=True)


if __name__ == "__main__":
    main()
