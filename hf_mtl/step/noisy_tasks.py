"""Pair each noisy task with its trusted rows and its noise method."""

import logging
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from ..batching.relabelling import ConcatenatedRows
from ..batching.rows import Rows, RowSource, starts
from ..batching.sources import DataSource
from ..config import MultiTaskConfig
from ..errors import UserError
from ..noise import Finish, Labels, NoiseMethod, noise_method, trusted_finish
from ..options import is_one_of
from ..tasks import Task

logger = logging.getLogger("hf_mtl")


@dataclass
class NoisyTask:
    task: Task
    source: int  # its place among the run's sources, of which it has one to itself
    rows: RowSource  # training rows, then trusted rows
    labels: Labels
    method: NoiseMethod
    finish: Finish | None = None
    finish_is_automatic: bool = False

    def finish_steps(self, schedule: int) -> int:
        steps = self.finish.steps(self.labels) if self.finish else 0
        share = self.method.longest_finish if self.finish_is_automatic else None
        return steps if share is None else min(steps, math.ceil(share * schedule))


def noisy_tasks(
    args: MultiTaskConfig, sources: Sequence[DataSource], trusted: Mapping[str, RowSource]
) -> list[NoisyTask]:
    automatic = is_one_of(args.trusted_finish, "auto")
    finish = None if automatic else trusted_finish(args.trusted_finish)
    if not trusted and (finish or not is_one_of(args.noise_method, "auto", "none")):
        what = "trusted_finish" if finish else f"noise_method {noise_method(args.noise_method).name!r}"
        raise UserError(f"{what} needs trusted rows. Pass trusted_dataset (`trusted:` in a recipe), or leave it out.")
    found = []
    for number, source in enumerate(sources):
        for task in source.tasks:
            if task.name not in trusted:
                if not is_one_of(task.noise_method, "auto", "none"):
                    raise task.error("its noise_method needs trusted rows. Give it some, or leave the method out.")
                continue
            method = noise_method(args.noise_method if task.noise_method is None else task.noise_method)
            labels = _labels(task, source, DataSource(trusted[task.name], [task]))
            method = method.suited_to(labels)
            if method.needs_classes and not labels.classes:
                raise task.error(f"{method.name!r} needs one class for each label. Use 'auto' or 'masking'.")
            task_finish = (Finish() if method.finishes else None) if automatic else finish
            rows = ConcatenatedRows(source.rows, trusted[task.name])
            found.append(NoisyTask(task, number, rows, labels, method, task_finish, automatic))
    return found


def without_trusted_rows(source: DataSource, method: NoiseMethod) -> NoisyTask:
    """A run's only task, for a method that needs no trusted rows."""
    [task], rows = source.tasks, source.labelled_rows
    targets, counts = _read(task, source)
    labels = Labels(targets, targets[:0], counts, rows, rows[:0], np.full(len(targets), -1), _classes(task, targets))
    return NoisyTask(task, 0, source.rows, labels, method)


def _classes(task: Task, targets: Tensor) -> int | None:
    return len(task.labels) if task.labels and task.spec.categorical and not targets.is_floating_point() else None


def _labels(task: Task, training: DataSource, trusted: DataSource) -> Labels:
    known: dict[bytes, np.ndarray] = {}
    trusted_targets, trusted_counts = _read(task, trusted)
    labelled = task.spec.unit_weights(task, trusted_targets).numpy() > 0
    if not labelled.any():
        raise task.error("no trusted row has a label. Fill in their label column.")
    keys = (key for rows in trusted.scan() for key in _row_keys(rows))
    for key, first, count in zip(keys, starts(trusted_counts), trusted_counts, strict=True):
        units = np.arange(first, first + count)
        if labelled[units].any():
            known[key] = np.where(labelled[units], units, -1)
    targets, counts = _read(task, training)
    repeats = np.full(len(targets), -1)
    keys = (key for rows in training.scan() for key in _row_keys(rows))
    for key, first, count in zip(keys, starts(counts), counts, strict=True):
        if key in known:
            repeats[first : first + count] = known[key]
    if (repeats >= 0).all():
        logger.warning("%s: every training row is among the trusted rows. Keep only those you checked.", task.name)
    return Labels(
        noisy=targets,
        trusted=trusted_targets,
        unit_counts=np.concatenate([counts, trusted_counts]),
        training_rows=training.labelled_rows,
        trusted_rows=len(counts) + trusted.labelled_rows,
        repeats=repeats,
        classes=_classes(task, targets),
    )


def _read(task: Task, source: DataSource) -> tuple[Tensor, np.ndarray]:
    chunks = [(rows.targets[task.name], rows.unit_counts(task.spec.per_word)) for rows in source.scan()]
    return torch.cat([targets for targets, _ in chunks]), np.concatenate([counts for _, counts in chunks])


def _row_keys(rows: Rows) -> Iterator[bytes]:
    """Rows are equal if the model cannot tell them apart."""
    tokens, words = np.split(rows.input_ids, rows.first_tokens[1:]), np.split(rows.words, starts(rows.word_counts)[1:])
    return (ids.tobytes() + b"|" + places.tobytes() for ids, places in zip(tokens, words, strict=True))
