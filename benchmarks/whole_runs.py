"""The features that train to the end, on the tiny encoder: `correction`, `auto`, `audit` and `group`."""

import tempfile
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path

from hf_mtl.analysis.group import group

from . import grouping, measuring, tables
from .noise_runs import STEPS, Runs
from .settings import Settings
from .timing import Timing, take_turns
from .turns import own_time

_NOISY_SET, _TRUSTED_ROWS, _LEARNING_RATE, _GROUPED_TASKS = "trec_rules", 100, 5e-4, 4


def _timed(settings: Settings, job: str) -> Timing:
    with tempfile.TemporaryDirectory() as folder:
        runs = Runs(Path(folder), _NOISY_SET, 0, _LEARNING_RATE, settings.tiny_encoder, 5 if settings.smoke else STEPS)
        rows, trusted = runs.rows, runs.trusted(_TRUSTED_ROWS)
        recipe = grouping.write_data(Path(folder), _GROUPED_TASKS)
        recipe = replace(recipe, model_name_or_path=settings.tiny_encoder).override(max_steps=runs.steps // 3 + 1)
        call = {
            "a plain training": partial(runs.train, rows),
            "`correction`": partial(runs.train, rows, trusted, noise_method="correction"),
            "`auto`": partial(runs.train, rows, trusted),
            "`audit`": partial(runs.audit, 0),
            "cleanlab's five folds": runs.cross_validated,
            "`group` by `pace`": partial(group, recipe, budget=2, method="pace"),
            "exhaustive search": partial(group, recipe, budget=2, method="full"),
        }[job]
        start = own_time()
        call()
        return Timing([own_time() - start], measuring.peak_bytes())


def section(settings: Settings) -> Iterator[str]:
    rows = []
    for peer, targets in (
        ("a plain training", {"`correction`": None, "`auto`": 1 / 2.5}),
        ("cleanlab's five folds", {"`audit`": 4}),
        ("exhaustive search", {"`group` by `pace`": 1}),
    ):
        timings = take_turns({job: partial(_timed, settings, job) for job in (*targets, peer)}, settings.rounds)
        for job, target in targets.items():
            ours, theirs = both = timings[job], timings[peer]
            figures = [*(f"{own.mean:.1f}" for own in both), tables.ratio(ours.speed_against(theirs), target)]
            rows.append([job, peer, *figures, *(tables.mebibytes(own.peak_bytes) for own in both)])
    yield (
        f"{settings.tiny_encoder}. `{_NOISY_SET}` with {_TRUSTED_ROWS} trusted rows, and {_GROUPED_TASKS} tasks to "
        "group, the winners' training included. The peers train with hf_mtl too. These jobs run one after the other."
    )
    yield tables.markdown(["hf_mtl", "peer", "s", "peer's s", "speed", "peak MiB", "peer's peak MiB"], rows)
