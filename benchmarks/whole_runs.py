"""Grouping tasks by `pace` against an exhaustive search, on the tiny encoder."""

import tempfile
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path

from hf_mtl.analysis.group import group

from . import grouping, measuring, tables
from .settings import Settings
from .timing import Timing, take_turns
from .turns import own_time

_TASKS, _STEPS = 4, 101


def _timed(settings: Settings, method: str) -> Timing:
    with tempfile.TemporaryDirectory() as folder:
        recipe = replace(grouping.write_data(Path(folder), _TASKS), model_name_or_path=settings.tiny_encoder)
        start = own_time()
        group(recipe.override(max_steps=2 if settings.smoke else _STEPS), budget=2, method=method)
        return Timing([own_time() - start], measuring.peak_bytes())


def section(settings: Settings) -> Iterator[str]:
    timings = take_turns({method: partial(_timed, settings, method) for method in ("pace", "full")}, settings.rounds)
    ours, theirs = both = timings["pace"], timings["full"]
    figures = [*(f"{own.mean:.1f}" for own in both), tables.ratio(ours.speed_against(theirs), 1)]
    yield f"{settings.tiny_encoder}, {_TASKS} tasks, with the winners' training. The jobs run one after the other."
    row = ["`group` by `pace`", "exhaustive search", *figures, *(tables.mebibytes(own.peak_bytes) for own in both)]
    yield tables.markdown(["hf_mtl", "peer", "s", "peer's s", "speed", "peak MiB", "peer's peak MiB"], [row])
