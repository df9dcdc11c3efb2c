"""How soon the command answers when it has nothing to compute."""

import json
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

from . import tables
from .settings import Settings
from .timing import Timing, median_timing

HF_MTL = (sys.executable, "-m", "hf_mtl")
_TARGET_SECONDS = 0.5

# A child's peak starts from its parent's, so a small process has to stand between.
_WATCH = """
import json, resource, subprocess, sys, time
start = time.perf_counter()
done = subprocess.run(sys.argv[1:], capture_output=True, text=True)
seconds, peak = time.perf_counter() - start, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss
unit = 1 if sys.platform == "darwin" else 1024
print(json.dumps([done.returncode, done.stdout + done.stderr, seconds, peak * unit]))
"""


def time_command(command: Sequence[str], status: int = 0, says: str = "") -> Timing:
    """A whole process, imports included, which must end with `status` and print `says`."""
    watcher = subprocess.check_output([sys.executable, "-c", _WATCH, *command], cwd=Path(__file__).parents[1])
    ended, output, seconds, peak = json.loads(watcher)
    if ended != status or says not in output:
        raise RuntimeError(f"{' '.join(command)} ended with status {ended}:\n{output}")
    return Timing([seconds], peak)


def section(settings: Settings) -> Iterator[str]:
    runs, rows = settings.rounds * (1 if settings.smoke else 5), []
    with tempfile.TemporaryDirectory() as folder:
        recipe = Path(folder) / "recipe.yaml"
        recipe.with_name("rows.csv").write_text("text,label\ngood,yes\nbad,no\n")
        recipe.write_text("tasks: [{name: mood, train: rows.csv}]\nlerning_rate: 1.0e-4\n")
        for name, words, status, says in (
            ("`hf-mtl --help`", ["--help"], 0, "usage"),
            ("`hf-mtl train` with a typo in the recipe", ["train", str(recipe)], 2, "lerning_rate"),
        ):
            timing = median_timing([time_command([*HF_MTL, *words], status, says) for _ in range(runs)])
            seconds = f"{timing.mean:.2f}" if timing.mean < _TARGET_SECONDS else f"**{timing.mean:.2f}**"
            rows.append([name, seconds, f"under {_TARGET_SECONDS}", tables.mebibytes(timing.peak_bytes)])
    yield tables.markdown(["command", f"s (median of {runs})", "target", "peak MiB"], rows)
