"""Time whole optimiser steps through `trainer.train()`, beside the peers, on the same rows.

`python -m benchmarks` runs the standard cases, and this command any other.

A contender is a peer, or hf_mtl as METHOD[/SAMPLER][/SETTING], such as `mgda` or `projection/exp3`. A sampler other
than `all` takes fewer rows in a step. `no-onednn` turns off `torch.backends.mkldnn`, so that our matrix products
come from the same library as the peers'. The other settings are `no-graphs` and `compiled`.
"""

import argparse
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from . import measuring, tables
from .contenders import build
from .device import by_device
from .peers import PEERS
from .settings import Settings
from .timing import Schedule, Timing, compare
from .workload import MIXES, Workload, real_tasks

_METHODS = ("projection", "metabalance", "mgda")
_TARGETS = by_device(  # of those methods, by the number of tasks
    cpu={tasks: {"torchjd": torchjd, "loop": 2, "stock": 1.5, "sum": 0.9} for tasks, torchjd in ((4, 4), (8, 7))},
    gpu={tasks: {"torchjd": torchjd, "loop": 3, "stock": 2, "sum": 0.8} for tasks, torchjd in ((4, 5), (8, 8))},
)
_SLOW = [name for name in PEERS if name.startswith("torchjd")]


def fastest_settings(timings: Mapping[str, Timing]) -> dict[str, Timing]:
    """Each peer only at the best of its settings."""
    best: dict[str, str] = {}
    for name, timing in timings.items():
        kind = name.partition("/")[0] if name in PEERS else name
        if kind not in best or timing.speed_against(timings[best[kind]]) > 1:
            best[kind] = name
    return {name: timing for name, timing in timings.items() if name in best.values()}


def table(timings: Mapping[str, Timing], tasks: int) -> str:
    """Where no target is set, hf_mtl should still be no slower than a peer."""
    shown = fastest_settings(timings)
    targets = {}
    for name in (name for name in shown if name not in PEERS):
        stated = _TARGETS.get(tasks, {}) if name in _METHODS else {}
        own: dict[str, float | None] = {peer: stated.get(peer.partition("/")[0], 1) for peer in shown if peer in PEERS}
        targets[name] = own | ({"sum": stated.get("sum")} if "sum" in shown and name != "sum" else {})
    return tables.training_table(timings, targets, tasks, hidden=timings.keys() - shown)


def case(settings: Settings, names: Sequence[str], tasks: int, mix: str, schedule: Schedule) -> str:
    rows = real_tasks(mix, tasks, schedule.steps * settings.batch_size)
    sizes = schedule.steps, settings.batch_size, settings.max_length
    workload = Workload(settings.encoder, rows, *sizes, bf16=settings.bf16)
    timings = compare(build, names, workload, schedule, settings.rounds, _SLOW)
    return f"{tables.heading(f'{tasks} tasks, {mix} lengths', workload, schedule)}\n\n{table(timings, tasks)}"


def methods(settings: Settings) -> Iterator[str]:
    names = [*_METHODS, "sum", "projection/no-onednn", "torchjd", "loop", "stock"]
    yield case(settings, names, 4, "mixed", settings.schedule(2, 5))
    yield case(settings, names, 8, "mixed", settings.schedule(2, 4))


def mixed_precision(settings: Settings) -> Iterator[str]:
    names = ["projection", "sum", "torchjd", "loop", "stock"]
    for tasks in (4, 8):
        yield case(replace(settings, bf16=True), names, tasks, "mixed", settings.schedule(3, 5, seconds=8))


def compiled_peers(settings: Settings) -> Iterator[str]:
    """Compiling takes minutes, which a smoke run spares."""
    peers = ["loop", "stock"] if settings.smoke else ["loop/compiled", "stock/compiled"]
    for bf16 in (False, True):
        yield case(replace(settings, bf16=bf16), ["projection", *peers], 4, "mixed", settings.schedule(3, 5))


def shapes(settings: Settings) -> Iterator[str]:
    names = ["projection", "loop", "stock"]
    tiny = replace(settings, encoder=settings.tiny_encoder)
    yield case(tiny, [*names, "sum"], 4, "mixed", settings.schedule(10, 30))
    yield case(settings, [*names, "unit_norm", "fade", "torchjd:UPGrad"], 4, "short", settings.schedule(2, 8))
    yield case(tiny, names, 4, "short", settings.schedule(10, 50))
    yield case(settings, names, 2, "mixed", settings.schedule(2, 3))
    yield case(settings, names, 4, "long", settings.schedule(1, 3, seconds=5))
    halved = replace(settings, batch_size=settings.batch_size // 2)
    yield case(halved, names, 16, "mixed", settings.schedule(1, 3, seconds=5))


def _options(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.steps", description=__doc__)
    option = parser.add_argument
    option("--model", default=Settings.encoder, help="an encoder's id or folder")
    option("--tasks", type=int, nargs="+", default=[4, 8], help="numbers of tasks, a table for each")
    option("--mix", choices=MIXES, nargs="+", default=["mixed"], help="the lengths of the tasks' rows")
    everyone = ["projection", "sum", "projection/no-onednn", "torchjd", "loop", "stock"]
    option("--contenders", nargs="+", default=everyone, help=f"the peers are {', '.join(PEERS)}")
    option("--tune", action="store_true", help="run each chosen peer at all its settings, and show the fastest")
    option("--steps", type=int, default=2, help="timed steps")
    option("--seconds", type=float, default=Schedule.seconds, help="stop a contender's timed steps after this long")
    option("--warmup", type=int, default=1, help="steps before the timed ones")
    option("--rounds", type=int, default=1, help="runs of each contender")
    option("--batch_size", type=int, default=Settings.batch_size, help="rows of each task in a step")
    option("--max_length", type=int, default=Settings.max_length)
    option("--bf16", action="store_true", help="mixed precision for all contenders")
    options = parser.parse_args(argv)
    if min(*options.tasks, options.steps, options.rounds, options.batch_size) < 1 or options.warmup < 0:
        parser.error("--tasks, --steps, --rounds and --batch_size must be 1 or more, and --warmup 0 or more")
    return options


def main(argv: Sequence[str] | None = None) -> None:
    options = _options(argv)
    variants = [name for name in PEERS if options.tune and name.partition("/")[0] in options.contenders]
    names = list(dict.fromkeys([*options.contenders, *variants]))
    sizes = {"batch_size": options.batch_size, "max_length": options.max_length}
    settings = Settings(options.rounds, encoder=options.model, bf16=options.bf16, **sizes)
    schedule = Schedule(options.warmup, options.steps, options.seconds)
    print(f"{measuring.machine()}. Rounds: {options.rounds}.\n\n{tables.LEGEND}")
    for mix in options.mix:
        for count in options.tasks:
            print(f"\n{case(settings, names, count, mix, schedule)}", flush=True)


if __name__ == "__main__":
    main()
