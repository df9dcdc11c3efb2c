"""Time every feature through the interface that users call, beside its peer, and print Markdown tables.

Tables go to standard output and progress to standard error. Run it on an otherwise idle machine with 20 GiB of
memory, since contenders take turns. HF_MTL_DEVICE=cuda runs it on a GPU, with BERT-base and bf16.
"""

import argparse
import sys
import tempfile
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from . import (
    generating,
    inference,
    large_models,
    measuring,
    rate,
    samplers,
    single,
    startup,
    steering,
    steps,
    tables,
    whole_runs,
)
from .settings import Settings, smoke_settings

SECTIONS: dict[str, Callable[[Settings], Iterator[str]]] = {
    "steps": steps.methods,
    "startup": startup.section,
    "samplers": samplers.section,
    "noise": steering.section,
    "rate": rate.section,
    "inference": inference.section,
    "generating": generating.section,
    "whole": whole_runs.section,
    "single": single.section,
    "shapes": steps.shapes,
    "bf16": steps.mixed_precision,
    "compiled": steps.compiled_peers,
}
ON_REQUEST = {"gpu-encoder": large_models.encoder, "gpu-decoder": large_models.decoder}  # too slow for a CPU


def _options(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument(
        "sections",
        nargs="*",
        metavar="SECTION",
        help=f"{', '.join(ON_REQUEST)}, or by default all of {', '.join(SECTIONS)}",
    )
    parser.add_argument("--rounds", type=int, default=1, help="runs of each contender; medians are shown")
    parser.add_argument("--smoke", action="store_true", help="only check that it runs, on tiny random models")
    options = parser.parse_args(argv)
    if unknown := [name for name in options.sections if name not in SECTIONS | ON_REQUEST]:
        parser.error(f"there is no section {unknown[0]!r}; choose from {', '.join(SECTIONS | ON_REQUEST)}")
    if options.rounds < 1:
        parser.error("--rounds must be 1 or more")
    return options


def main(argv: Sequence[str] | None = None) -> int:
    """A section that fails does not cost the later ones, but the exit status is then 1."""
    options, status = _options(argv), 0
    print(f"{measuring.machine()}. Rounds: {options.rounds}.\n\n{tables.LEGEND}")
    if options.smoke:
        print("\n**A smoke run: the figures mean nothing.**")
    with tempfile.TemporaryDirectory() as folder:
        settings = smoke_settings(Path(folder), options.rounds) if options.smoke else Settings(options.rounds)
        for name in options.sections or SECTIONS:
            print(f"\n## {name}", flush=True)
            start = time.perf_counter()
            try:
                for text in (SECTIONS | ON_REQUEST)[name](settings):
                    print(f"\n{text}", flush=True)
            except Exception:
                traceback.print_exc()
                print("\n**This section failed.**", flush=True)
                status = 1
            print(f"section {name}: {time.perf_counter() - start:.0f} s", file=sys.stderr)
    return status


if __name__ == "__main__":
    sys.exit(main())
