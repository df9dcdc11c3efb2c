"""Timings as Markdown, with each ratio beside its target."""

from collections.abc import Collection, Iterable, Mapping, Sequence

from .timing import Schedule, Timing
from .workload import Workload

# For each of our contenders, whom it is compared with and the speed that it should reach. None sets no target.
Targets = Mapping[str, Mapping[str, float | None]]

LEGEND = (
    "A ratio says how many times as fast hf_mtl is, over the steps that both contenders ran. Its target follows, "
    "and a miss is bold. A slow contender runs fewer steps, so its ms/step is over other rows, and it has no time for "
    "`train()`, which otherwise includes starting and warming up. Peaks are those of a process for each contender. "
    "The bound is the stock Trainer's peak plus one gradient for each task."
)


def markdown(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [header, ["---", *["--:"] * (len(header) - 1)], *rows]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def ratio(speed: float, target: float | None) -> str:
    if target is None:
        return f"{speed:.2f}×"
    return f"{speed:.2f}× ≥ {target:g}" if speed >= target else f"**{speed:.2f}× < {target:g}**"


def mebibytes(size: float) -> str:
    return f"{size / 2**20:.0f}"


def heading(title: str, workload: Workload, schedule: Schedule) -> str:
    return (
        f"### {title}\n\n{workload.model}, {'bf16' if workload.bf16 else 'float32'}, {workload.batch_size} rows a "
        f"task, at most {workload.max_length} tokens. Warm-up steps: {schedule.warmup}."
    )


def training_table(timings: Mapping[str, Timing], targets: Targets, tasks: int, hidden: Collection[str] = ()) -> str:
    """`hidden` contenders get no row, but may still set the memory bound."""
    against = [name for name in timings if any(name in own for own in targets.values())]
    plain = min((timing.peak_bytes for name, timing in timings.items() if name.startswith("stock")), default=None)

    def row(name: str, timing: Timing) -> list[str]:
        own = targets.get(name, {})
        bound = plain + tasks * timing.gradient_bytes if plain and name in targets else None
        peak = mebibytes(timing.peak_bytes)
        return [
            f"hf_mtl {name}" if name in targets else name,
            f"{timing.mean * 1000:.0f}",
            *(ratio(timing.speed_against(timings[other]), own[other]) if other in own else "" for other in against),
            str(len(timing.seconds)),
            f"{timing.first_seconds * 1000:.0f}" if timing.first_seconds else "",
            f"{timing.train_seconds:.1f}" if timing.train_seconds else "",
            f"**{peak}**" if bound and timing.peak_bytes > bound else peak,
            mebibytes(bound) if bound else "",
        ]

    header = ["contender", "ms/step", *(f"against {name}" for name in against)]
    header += ["timed steps", "first step ms", "train() s", "peak MiB", "bound MiB"]
    return markdown(header, (row(name, timing) for name, timing in timings.items() if name not in hidden))
